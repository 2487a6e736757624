"""One cancellation trial, and the runtimes and workloads that it is run on."""
