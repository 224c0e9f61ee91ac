"""`quantize`: which layers there are, what each should become, and putting the result into the model."""
