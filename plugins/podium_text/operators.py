"""The text operators. They import their implementation lazily, so that a task without text loads none."""

from typing import override

from podium.errors import InputError
from podium.examples import Examples
from podium.features import FeatureSet, Operator, Proposal, Trying
from podium.settings import SettingTypes
from podium_text.embeddings.settings import SETTINGS_KEY, EncoderSettings
from podium_text.text_columns import find_text_columns


class TextFeatures(Operator):
    """Lengths and topics of a text column; similarities and graph statistics of a pair."""

    stage = 1
    setting_types: SettingTypes = {}

    @override
    def applies(self, examples: Examples) -> bool:
        return bool(find_text_columns(examples))

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_text.features.fitting import fit_text_features

        proposal = Proposal([])
        for text_columns in find_text_columns(known.examples):
            part = fit_text_features(text_columns, known.examples, trying.effort.seed)
            proposal.features += part.features
            proposal.columns |= part.columns
            proposal.steps += part.steps
        return proposal


class SentenceFeatures(Operator):
    """Features from a pretrained sentence encoder. It runs only if the task names one."""

    stage = 1
    share = 0.6
    default = False
    setting_types: SettingTypes = {
        name: field.rebuild_annotation() for name, field in EncoderSettings.model_fields.items()
    }

    @override
    def applies(self, examples: Examples) -> bool:
        settings = EncoderSettings.from_task(examples.task)
        if not find_text_columns(examples):
            raise InputError(
                f"{SETTINGS_KEY}.model={settings.model!r} needs a text column, but no column is text. "
                "Remove the settings, or set `text_pairs`."
            )
        return True

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_text.embeddings.encoder import SentenceEncoder
        from podium_text.embeddings.step import fit_sentence_features

        encoder = SentenceEncoder.from_settings(EncoderSettings.from_task(known.examples.task))
        timeout_seconds = trying.effort.remaining / self.share
        return fit_sentence_features(encoder, known.examples, trying.effort, timeout_seconds)
