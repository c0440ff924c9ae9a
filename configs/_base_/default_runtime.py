runner_type = "avvp_zoo.Runner"  # for MMEngine's registry
work_dir = None  # work_dirs/<config name>
load_from = None
resume = False
precision = "auto"
log_interval = 50

# They embed the classes' prompts for the methods that read text, unless the prompt tables in
# <data root>/prompts/ already hold every embedding.
text_encoders = dict(audio=dict(type="CLAPText"), visual=dict(type="CLIPText"))

# Add dict(type="TensorboardVisBackend") or dict(type="WandbVisBackend") to log there too.
visualizer = dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")])
