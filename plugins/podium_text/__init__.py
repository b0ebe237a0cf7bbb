"""Features and models for text columns, and for pairs of them."""

from podium import hookimpl


@hookimpl
def podium_operators() -> dict[str, str]:
    """Register the "text" and "sentence_encoder" operators."""
    return {
        "text": "podium_text.operators:TextFeatures",
        "sentence_encoder": "podium_text.operators:SentenceFeatures",
    }


@hookimpl
def podium_steps() -> dict[str, str]:
    """Register the step of each operator."""
    return {
        "text": "podium_text.features.step:TextStep",
        "sentence_encoder": "podium_text.embeddings.step:SentenceStep",
    }


@hookimpl
def podium_models() -> dict[str, str]:
    """Register the "tfidf" and "twin" models."""
    return {"tfidf": "podium_text.models.tfidf:TfidfLinear", "twin": "podium_text.models.siamese:Siamese"}
