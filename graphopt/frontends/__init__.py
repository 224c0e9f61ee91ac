"""Each front end turns a model of another format into plain MNN ops."""
