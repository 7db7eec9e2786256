"""Pretrain a model: the same as `t5-finetune pretrain`. See --help."""

from t5_finetune.cli.main import main

if __name__ == "__main__":
    main("pretrain")
