"""One call's pipeline: validate, fill in, permit, run, snapshot."""
