"""Made-up samples for a model that was given none. docs/reference/samples.md says what they are like.

search.py finds what each input is for (roles.py), the sizes at which the model runs (sizes.py, trial.py), the range
of its pixels (pixel_range.py) or features (feature_range.py), and its frequent tokens (vocabulary.py). samples.py then
draws any number of samples, with pictures.py, tokens.py and signals.py.
"""

from graphopt.runtime.synthetic.samples import HELD_OUT, SyntheticSamples
from graphopt.runtime.synthetic.search import NoSamplesError, make_samples

__all__ = ["HELD_OUT", "NoSamplesError", "SyntheticSamples", "make_samples"]
