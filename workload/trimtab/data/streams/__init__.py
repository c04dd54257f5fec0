"""Data that can only be read in order. A job has one stream for each replica at its full size.

- `provider`: `Streams`, which gives the loader the samples of a step. Start here.
- `source`: what the script passed as `dataset`, and how to open a stream of it.
- `parts`: look inside a stream, for what its state leaves out.
- `position`: how far a stream has been trained on, which checkpoints and peers carry.
- `reading`: read one stream, and find a position in it again.
- `readers`: do that in the training process, or in a loader worker.
- `shuffle_buffer`: make the state of Hugging Face's `shuffle` exact.
"""
