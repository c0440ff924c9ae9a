dataset = dict(type="LFAV", modality_labels=True)
data_root = "data/lfav"
