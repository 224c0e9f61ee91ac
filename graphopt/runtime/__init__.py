"""Run models on the real MNN runtime, in a child process.

What to run is a `Runnable` (runnable.py), where to run it a `Target` (target.py), and what to run it on a `SampleSet`
(samples.py). A `Runtime` (process.py) starts worker.py as a child (child.py), and sends it all three.
"""
