"""What MNN gets wrong, by release and back end, and what to write instead."""
