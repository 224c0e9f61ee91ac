"""`profile`: what each layer costs, holds, and loses when it is quantized."""
