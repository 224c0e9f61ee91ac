"""`fp16_safe`: keep every value within float16's range, and leave the results in float32 as they were."""
