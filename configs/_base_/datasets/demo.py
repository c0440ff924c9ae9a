# Synthetic data, written to the cache directory on first use.
dataset = dict(type="Demo")
data_root = None
save_timeline = True
