"""The backend that runs a job as processes on this machine, for `trimtab run` and `trimtab demo`.

backend   runs one job under the reconciler, and handles the user's signals
pod       an agent's process, which stands in for a pod, and the Python that it runs on
gpus      shares the machine's GPUs among the pods
folder    the run's folder, which stands in for the API server
"""
