"""Fine-tune a model: the same as `t5-finetune finetune`. See --help."""

from t5_finetune.cli.main import main

if __name__ == "__main__":
    main("finetune")
