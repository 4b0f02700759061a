"""The config's `tempo` section."""

from agentic_rl.core.section import FOR_METHOD, Count, Fraction, Positive, Resume, Section, Size


class TempoConfig(Section):
    marks = (FOR_METHOD, Resume.RESCORES_TRAINING)

    segment_turns: Size = 10
    value_samples: Size = 2
    critic_tokens: Size = 256
    max_return: Positive = 1.0
    stored_states: Size = 256
    fresh_share: Fraction = 0.25
    warmup_steps: Count = 4
