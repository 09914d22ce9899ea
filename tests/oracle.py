"""TRL, as an independent answer."""


def trl_arguments(config, folder, **options):
    shared = dict(use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, disable_tqdm=True)
    return config(output_dir=str(folder / "trl"), **shared | options)


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))
