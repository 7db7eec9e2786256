"""T5-PEGASUS's tokenizer and splitter: python original_tokenizer.py VOCAB TEXTS.json RESULTS.json"""

import json
import sys
from pathlib import Path

import jieba
from bert4keras.snippets import text_segmentate
from bert4keras.tokenizers import Tokenizer

tokenizer = Tokenizer(sys.argv[1], do_lower_case=True, pre_tokenize=lambda text: jieba.cut(text, HMM=False))
texts = json.loads(Path(sys.argv[2]).read_text())
results = [[tokenizer.encode(text)[0], text_segmentate(text, 32, "\n。")] for text in texts]
Path(sys.argv[3]).write_text(json.dumps(results))
