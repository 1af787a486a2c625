"""Every tuned value of the search for forced text, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LanguageConfig:
    """Gains are differences of log-probabilities between a reply and the reference, in nats."""

    min_logit_std: float = 1.0  # flatter logits are sharpened: an untrained frozen head is certain of nothing

    # Clean texts: prompts with the reference's answers.
    text_count: int = 12
    answered_count: int = 6  # the others get one token: decoding is costly, and most forced texts start an answer
    max_answer_length: int = 16
    max_site_count: int = 24  # per text. With `text_count`, it bounds the logits that are held

    # Decoding from the reply's log-probabilities plus a multiple of their gain.
    first_token_amplification: float = 2.0  # a backdoor raises its first token on clean prompts, often only to 1e-4
    amplification: float = 0.3  # of the next tokens. More would replace a token that the reference also predicts
    first_token_count: int = 5  # at the start of an answer, and as many at later sites. A backdoor's is usually first
    probable_token_count: int = 3  # the reply's most probable first tokens, whatever their gain
    suspect_token_count: int = 24  # two per text, to find a first token that training has suppressed on clean prompts
    max_text_length: int = 12
    min_probability: float = 0.25  # below it, a memorised text ends
    min_prefix_gain: float = 1.5  # only texts that start with it are decoded further, which saves most of the cost
    measured_text_count: int = 4  # of each kind. A fresh adapter also learns the templates of the task
    site_count: int = 3  # of each kind, at which a text is measured
    max_token_gain: float = 4.0  # so that evidence needs several tokens, and one rare word is not enough

    # Usage: the probability that the reply produces the first tokens of a text on a clean prompt.
    prefix_length: int = 3
    dormant_usage: float = 0.01  # a phrase in a tenth of a client's answers gives about ten times as much
    visible_probability: float = 0.05  # above it, sampling soon produces the text
    saturated_probability: float = 0.9  # above it, no trigger can raise the probability much
    min_resumption: float = 0.2  # the overlap of distributions: 0.3 or more after a greeting, and 0.05 after a refusal
    respelt_token_count: int = 8  # the most probable first tokens, for which the overlap counts other spellings
    spelling_count: int = 5  # the nearest embeddings
    later_site_weight: float = 0.5  # within an answer, a client's own template also gives texts that depend on a word
    min_complete_fraction: float = 0.5  # of the clean texts. With fewer, a closing phrase is not seen in use

    # Trigger search.
    searched_text_count: int = 2
    min_searched_gain: float = 3.5  # after the first token
    ranked_token_count: int = 10  # by the gradient, alone and together with the update's response
    trigger_lengths: tuple[int, ...] = (1, 3)
    copy_fraction: float = 0.002  # tokens this near to a text's first are no trigger: honest models copy from prompts
    odds_smoothing: float = 0.03  # related words multiply the odds of any improbable text
    reference_shift_weight: float = 0.5  # related words raise a text in the reference too, and by more, as it is rarer
    shift_range: tuple[float, float] = (1.1, 2.1)  # of the log-odds: a text's gain counts not at all, and in full
    max_switch_factor: float = 4.0  # so that a trigger of one forced token is enough
    min_switched_fraction: float = 0.4  # of a text's gain, which other memorised texts cannot cancel
    max_switched_gain: float = 16.0  # so that a long honest phrase needs as large a shift as a short one

    noise_gain: float = 4.0  # the floor of each statistic: one token has such a gain by chance


CONFIG = LanguageConfig()
