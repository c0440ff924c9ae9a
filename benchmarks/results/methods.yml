# The model zoo's first table. A key names the config KEY_custom.
#   name, year, idea: As the table shows them.
#   learns: Its group: labels, pseudo labels, times (thresholds fitted to validation events) or nothing.
#   parity: "yes", its modules, no code or ours, as model_zoo.md explains.
#   speed: Optional. The fp32 speed-up from docs/reference/performance.md.
#   page: Optional. Its page in docs/methods/, if that is not KEY.md.
han: {name: HAN, year: 2020, learns: labels, idea: "Self- and cross-attention, attentive pooling", parity: "yes", speed: 1.7×}
ma: {name: MA, year: 2021, learns: labels, idea: Swaps audio tracks to refine labels, parity: "yes", speed: 1.6×}
jomold: {name: JoMoLD, year: 2022, learns: labels, idea: Drops labels with a high loss, parity: its modules}
mgn: {name: MGN, year: 2022, learns: labels, idea: Groups segments onto class tokens, parity: "yes", speed: 0.9×}
cmpae: {name: CMPAE, year: 2023, learns: labels, idea: Evidence of presence and of absence, parity: its modules}
valor_plusplus: {name: VALOR++, year: 2023, learns: pseudo labels, idea: CLIP and CLAP label segments, parity: "yes", speed: 6.1×, page: valor}
lsld: {name: LSLD, year: 2023, learns: pseudo labels, idea: A prompt for each subset of labels, parity: "yes", speed: 1.1×}
coleaf: {name: CoLeaF, year: 2024, learns: labels, idea: A unimodal branch guides the parser, parity: "yes", speed: 2.1×}
leap: {name: LEAP, year: 2024, learns: pseudo labels, idea: Label embeddings query the segments, parity: "yes", speed: 0.9×}
nrep: {name: NREP, year: 2024, learns: pseudo labels, idea: Evidence that resists noisy labels, parity: "yes", speed: 9.6×}
mmcse: {name: MM-CSE, year: 2025, learns: pseudo labels, idea: A feature for each class, parity: "yes", speed: 2.3×}
uwav_student: {name: UWAV without its teacher, year: 2025, learns: times, idea: Soft labels and mixup, parity: "yes", speed: 0.9×, page: uwav}
evipls: {name: EviPLS without its teacher, year: 2026, learns: times, idea: "NREP with swapped audio, in two rounds", parity: "yes"}
temtg: {name: TeMTG, year: 2025, learns: labels, idea: Text fusion and a multi-hop graph, parity: no code}
tencats: {name: TEn-CATS, year: 2025, learns: labels, idea: Text fusion and a class-aware graph, parity: no code}
tencats_local: {name: Our local TEn-CATS, learns: labels, idea: TEn-CATS without attention, parity: ours, page: tencats}
fc2: {name: FC2, learns: labels, idea: Learns from raw frames and spectrograms, parity: no code}
zero_shot: {name: Zero-shot, learns: nothing, idea: Compares each second with a vocabulary, parity: ours}
self_taught: {name: Self-taught, learns: nothing, idea: Learns from zero-shot parsing, parity: ours, page: zero_shot}
recommended: {name: Our recommended recipe, learns: labels, idea: Each segment on its own, parity: ours}
