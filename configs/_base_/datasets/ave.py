dataset = dict(type="AVE", background_videos=True)
data_root = "data/ave"
