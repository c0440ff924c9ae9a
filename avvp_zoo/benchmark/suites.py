"""Named lists of configs that reproduce the tables of TEn-CATS (arXiv 2509.04086v1)."""

from typing import NamedTuple


class Suite(NamedTuple):
    dataset: str  # as `avvp prepare` names it
    rows: dict[str, str]  # each row's config, by its name in the paper


SUITES = {
    "tencats_table1": Suite(
        "llp",
        {
            "HAN": "han_llp",
            "MGN": "mgn_llp",
            "MA": "ma_llp",
            "CMPAE": "cmpae_llp",
            "CoLeaF": "coleaf_llp",
            "LEAP": "leap_llp",
            "VALOR++": "valor_plusplus_llp",
            "LSLD+": "lsld_llp",
            "NREP": "nrep_llp",
            "TEn-CATS": "tencats_llp",
            "TEn-CATS, oracle text": "tencats_llp_oracle",
        },
    ),
    "tencats_table2": Suite(
        "llp",
        {
            "CoLeaF, same features": "coleaf_clip_clap_llp",
            "CATS on audio": "cats_audio_llp",
            "CATS on visual": "cats_visual_llp",
            "CATS": "cats_llp",
            "BiT": "bit_llp",
            "TEn-CATS": "tencats_llp",
        },
    ),
    "tencats_table3": Suite(
        "unav100",
        {
            "HAN": "han_unav100",
            "MA": "ma_unav100",
            "JoMoLD": "jomold_unav100",
            "CMPAE": "cmpae_unav100",
            "CoLeaF": "coleaf_unav100",
            "CATS": "tencats_unav100",
        },
    ),
}
