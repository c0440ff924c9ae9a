"""The layouts of the authors' checkpoints. Importing this does not import torch."""

from avvp_zoo.checkpoints.converters import coleaf, han, leap, mgn, mmcse, nrep, unav, uwav

CONVERTERS = {
    "han": han.HAN,
    "valor": han.VALOR,
    "coleaf": coleaf.COLEAF,
    "ma": han.MA,
    "mgn": mgn.MGN,
    "lsld": han.LSLD,
    "leap": leap.LEAP,
    "nrep": nrep.NREP,
    "mmcse": mmcse.MMCSE,
    "uwav": uwav.UWAV,
    "uwav_teacher": uwav.TEACHER,
    "evipls": nrep.EVIPLS,
    "unav": unav.UNAV,
}
