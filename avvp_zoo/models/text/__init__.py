from avvp_zoo.models.text.sources import OracleText, PredictedText, ShiftedText, ZeroShotText
