"""The TrainingJob resource: its spec, its status, and the schema made from them."""
