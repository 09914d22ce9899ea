# accelerate launch --config_file launch/accelerate.yaml recipes/cpt_packed.py ... --engine fsdp
# accelerate only starts the processes. The recipe's --engine and --dtype choose sharding and precision.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
