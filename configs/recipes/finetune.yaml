# python -m train.finetune
format_version: 1
seed: 0
out: out/finetune
model: sentence-transformers/all-MiniLM-L6-v2
layer: encoder.encoder.layer.5
data: null
held_out: 500
max_tokens: 16
batch_size: 32
steps: 240
every_n_steps: 40
learning_rate: 1.0e-4
collapse_rate: 5.0e-3
