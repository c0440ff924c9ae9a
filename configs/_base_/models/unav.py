# The UnAV detector, which is fully supervised: it learns from the training split's event times.
model = dict(
    type="SingleBranchParser",
    width=512,
    transforms=dict(type="EventCrop", ratio=(0.9, 1.0), max_segments=224, shift=0.5),
    encoder=dict(type="ConvTransformerEncoder", layers=2, heads=4, positions=224),
    temporal=[
        dict(type="CrossModalPyramid", scales=6, heads=4),
        dict(type="ClassDependency", class_width=128),
    ],
    head=dict(type="BoundaryHead", scales=6),
    losses=dict(classes=dict(type="PointFocalLoss"), boundaries=dict(type="DistanceIoULoss")),
    decoder=dict(type="SoftNMSDecoder", threshold=0.3, sigma=0.4, top_k=2000, max_intervals=100),
)
