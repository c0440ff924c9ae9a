"""Miniature pretrained networks, with random weights."""

import json
import warnings

import torch


def _build_roberta_tokenizer():
    import transformers as hf

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"ĠTabcdefghijklmnopqrstuvwxyz"]
    return hf.RobertaTokenizer({token: index for index, token in enumerate(tokens)}, [])


def _save_clap(directory):
    import transformers as hf

    audio = {"patch_embeds_hidden_size": 4, "hidden_size": 32, "depths": [1] * 4, "enable_fusion": True}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.ClapConfig(
        text_config=text | {"vocab_size": 64, "initializer_factor": 10.0},
        audio_config=audio | {"num_attention_heads": [1] * 4},
        projection_dim=16,
    )
    hf.ClapModel(config).save_pretrained(directory)
    hf.ClapProcessor(hf.ClapFeatureExtractor(), _build_roberta_tokenizer()).save_pretrained(directory)


def _save_siglip(directory, resample):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    text = {"vocab_size": 32, "max_position_embeddings": 40, "bos_token_id": None, "eos_token_id": None}
    config = hf.SiglipConfig(
        text_config=sizes | text, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    hf.SiglipModel(config).save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate("?_abcdefghijklmnopqrstuvwxyz")}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_").save_pretrained(directory)
    preprocessor = {"resample": resample, "size": {"height": 16, "width": 16}}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))


def _save_tagger(directory, labels):
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.ASTConfig(**sizes, max_length=128, initializer_range=0.5, id2label=dict(enumerate(labels)))
    hf.ASTForAudioClassification(config).save_pretrained(directory)
    with warnings.catch_warnings(action="ignore"):  # Some of AST's mel filters are empty.
        hf.ASTFeatureExtractor(max_length=128).save_pretrained(directory)


def _save_audio_encoders(directory):
    import transformers as hf

    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    stack_sizes = {
        f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()
    }
    hf.WhisperModel(hf.WhisperConfig(d_model=8, **stack_sizes)).save_pretrained(directory / "whisper")
    hf.WhisperFeatureExtractor().save_pretrained(directory / "whisper")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    hf.Wav2Vec2Model(hf.Wav2Vec2Config(conv_dim=[4] * 7, **sizes)).save_pretrained(directory / "wav2vec2")
    hf.Wav2Vec2FeatureExtractor().save_pretrained(directory / "wav2vec2")


def _save_clip(directory):
    import open_clip

    config = {
        "embed_dim": 12,
        "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8},
        "text_cfg": {"layers": 1, "width": 8, "heads": 1},
    }
    (directory / "Tiny").mkdir()
    (directory / "Tiny.json").write_text(json.dumps(config))
    open_clip.add_model_config(directory / "Tiny.json")
    torch.save(open_clip.CLIP(**config).state_dict(), directory / "Tiny" / "openai.pt")


def save_laion_clap(directory, stem_width=4):
    """Save a CLAP under VALOR's file name, in laion-clap's layout, and return it as a `ClapModel`."""
    import transformers as hf

    audio = {"patch_embeds_hidden_size": stem_width, "hidden_size": 8 * stem_width, "enable_fusion": True}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = hf.ClapConfig(
        text_config=text | {"vocab_size": 64, "layer_norm_eps": 1e-5},
        audio_config=audio | {"depths": [2, 1, 1, 1], "num_attention_heads": [1, 2, 2, 4]},
        projection_dim=16,
    )
    model = hf.ClapModel(config).eval()
    for parameter in model.parameters():  # Layer norms and biases start out interchangeable.
        parameter.data += 0.05 * torch.randn_like(parameter)
    laion_names = {
        "audio_model.audio_encoder": "audio_branch",
        "text_model": "text_branch",
        "linear1": "0",
        "linear2": "2",
    }
    swin_names = {
        "batch_norm": "bn0",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "attention.self": "attn",
        "attention.output.dense": "attn.proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    }
    state_dict = {}
    for key, tensor in model.state_dict().items():
        for name, laion_name in (laion_names | (swin_names if key.startswith("audio") else {})).items():
            key = key.replace(name, laion_name)
        state_dict[f"module.{key}"] = tensor
    for key in [key for key in state_dict if ".attn.query." in key]:
        projections = [state_dict.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        state_dict[key.replace("query", "qkv")] = torch.cat(projections)
    (directory / "lukewys/laion_clap").mkdir(parents=True)
    torch.save({"epoch": 1, "state_dict": state_dict}, directory / "lukewys/laion_clap/630k-fusion-best.pt")
    _build_roberta_tokenizer().save_pretrained(directory / "FacebookAI/roberta-base")
    return model


def save_networks(directory):
    torch.manual_seed(0)
    _save_clap(directory / "laion/clap-htsat-fused")
    _save_audio_encoders(directory / "tiny")
    _save_clip(directory)
    _save_siglip(directory / "google/siglip-base-patch16-224", resample=3)
    _save_siglip(directory / "google/siglip2-base-patch16-224", resample=2)
    _save_tagger(directory / "tiny/tagger", ["Bark", "Speech", "Unheard of"])
    _save_tagger(directory / "tiny/keywords", ["yes", "no", "Speech"])
    return directory
