"""The life of a run: claim its folder, plan or restore it, run the loop, and sum up."""
