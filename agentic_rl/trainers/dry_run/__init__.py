"""One rank of the real trainer at true size, on tensors that have shapes and no memory."""
