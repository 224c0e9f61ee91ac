"""The main job: move weights out of a model into a weight file, and back. Read the files in this order.

externalize, inline   The two passes. They only mark where each record belongs.
placement             Which records MNN can load from a weight file.
offsets               Give each marked record an offset, and store equal bytes once.
stored_form           Make the tables that point at those offsets.
writer                Write the weight file, then the model with that file's fingerprint.
shared_set            The same, for several models and one weight file.
weight_files, binding The way back: open the weight file, and point each record at its bytes.
fingerprint           The size and hash that tie a model to its weight file.
ownership             Which models need a weight file, and so whether it may be replaced.
"""
