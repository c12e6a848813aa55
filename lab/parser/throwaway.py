"""Trains small Stanza models with Stanza's own trainers, to test the `stanza` extractor with.

Run it as `python dev.py train stanza TREEBANK FOLDER`. They are for machines that cannot fetch the
official models, and are far weaker than those.
"""

import argparse
import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import torch
from stanza.models import constituency_parser, lemmatizer, parser, tagger
from stanza.models.common.pretrain import Pretrain, PretrainedWordVocab
from stanza.models.constituency import parser_training
from stanza.models.constituency.tree_reader import read_trees
from stanza.utils.conll import CoNLL

NAME = "throwaway"
_LONGEST = 20  # words in a sentence
_HELD = 30  # sentences that the trainers choose their best step by


def train(treebank: Path, folder: Path, steps: int) -> None:
    """`treebank` holds `dep/*.conllu` and `const/*.ptb`, as GUM does."""
    documents = [CoNLL.conll2doc(file) for file in sorted(treebank.glob("dep/*.conllu"))]
    sentences = [s for d in documents for s in d.sentences if len(s.words) <= _LONGEST]
    texts = (file.read_text(encoding="utf-8") for file in sorted(treebank.glob("const/*.ptb")))
    trees = [t.prune_none().simplify_labels() for text in texts for t in read_trees(text)]
    trees = [t for t in trees if len(t.children) == 1 and len(t.leaf_labels()) <= _LONGEST]
    models = folder / "en"
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch)
        for name, chosen in (("train", slice(None)), ("eval", slice(_HELD))):
            rows = "".join(f"{sentence:c}\n\n" for sentence in sentences[chosen])
            (data / f"{name}.conllu").write_text(rows, encoding="utf-8")
            (data / f"{name}.ptb").write_text("\n".join(map(str, trees[chosen])), encoding="utf-8")
        words = sorted({word.text.lower() for s in sentences for word in s.words})
        vectors = _random_vectors(words, models / "pretrain" / f"{NAME}.pt")

        def arguments(processor: str, ending: str, more: str) -> list[str]:
            return [
                *("--train_file", f"{data}/train.{ending}", "--eval_file", f"{data}/eval.{ending}"),
                *("--save_dir", str(models / processor), "--save_name", f"{NAME}.pt"),
                *(() if processor == "lemma" else ("--wordvec_pretrain_file", vectors)),
                *f"--shorthand en_{NAME} --device cpu --seed 0 {more}".split(),
            ]

        small = (
            f"--max_steps {steps} --eval_interval {steps // 2} --hidden_dim 64 --num_layers 1 "
            "--no_char --deep_biaff_hidden_dim 48 --dropout 0.1 --word_dropout 0.1 --word_cutoff 1 "
            "--no_second_optim --optim adam --lr 0.005 --augment_nopunct 0"
        )
        tagger.main(arguments("pos", "conllu", f"{small} --batch_size 24"))
        lemmatizer.main(arguments("lemma", "conllu", "--dict_only"))
        parser.main(arguments("depparse", "conllu", f"{small} --batch_size 300 --no_checkpoint"))
        shape = "--hidden_size 48 --num_lstm_layers 1 --no_multistage --optim adamw"
        schedule = (
            f"--epochs 2 --epoch_size {3 * steps} --train_batch_size 10 --learning_rate 0.005"
        )
        plain = "--no_retag --no_checkpoint --oracle_frequency 0 --no_check_valid_states"
        # This trainer ranks its epochs with CoreNLP, a Java program. Here the last one wins.
        with patch.multiple(
            parser_training,
            EvaluateParser=lambda kbest: nullcontext(),
            run_dev_set=Mock(side_effect=[(epoch, None, None) for epoch in (1, 2)]),
        ):
            constituency_parser.main(
                arguments("constituency", "ptb", f"{shape} {schedule} {plain}")
            )
    _write_resources(folder)


def _random_vectors(words: list[str], file: Path) -> str:
    vocabulary = PretrainedWordVocab(words)
    table = torch.randn(len(vocabulary), 16, generator=torch.Generator().manual_seed(0))
    Pretrain(vocab=vocabulary, emb=table).save(str(file))
    return str(file)


def _write_resources(folder: Path) -> None:
    """The index by which a pipeline finds its default models."""
    needs = {"dependencies": [{"model": "pretrain", "package": NAME}]}
    entries = {name: {NAME: needs} for name in ("pos", "depparse", "constituency")}
    entries |= {name: {NAME: {}} for name in ("tokenize", "lemma")}
    english = {"lang_name": "English", "packages": {"default": dict.fromkeys(entries, NAME)}}
    (folder / "resources.json").write_text(json.dumps({"en": english | entries}), encoding="utf-8")


def main(argv: list[str]) -> None:
    options = argparse.ArgumentParser(prog="dev.py train stanza", description=__doc__)
    options.add_argument("treebank", type=Path, help="a checkout of amir-zeldes/gum, or a part")
    options.add_argument("folder", type=Path, help="where the models go")
    options.add_argument("--steps", type=int, default=600)
    args = options.parse_args(argv)
    train(args.treebank, args.folder, args.steps)
