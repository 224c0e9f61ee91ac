"""`diff`: compare two models op by op."""
