# DCL on STL-10 at 64 px for 200 epochs, with the settings of paper/align_uniform.
#   deepspeed --hostfile hostfile --module vlp.train paper/dcl-stl10 data.train=SHARDS run_dir=runs/dcl-stl10
# Published at batches of 32 and 768: linear probe 81.0% and 84.4%, against 78.9% and 83.2% for
# alignment and uniformity. Those runs used another tower, and the temperature is a choice.
# It has not been reproduced here.
base: paper/align_uniform
data: {jitter: [0.4, 0.4, 0.4, 0.4], jitter_share: 1.0, blur_share: 0}
objective: {name: dcl, projector: [128]}
