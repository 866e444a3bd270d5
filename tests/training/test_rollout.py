"""What the update is handed: the ids, log-probs and rewards of whole episodes."""

import re
from dataclasses import replace

import jax
import numpy as np

from ragen_jax.models.heads import language_logits
from ragen_jax.rollout.sequences import gather_sequences, hidden_states, reply_log_probs
from ragen_jax.text.span import Tokens, stack_rows, to_list


def turns_of(played, episode):
    """The prompt ids and the reply ids of each turn."""
    return [
        [to_list(Tokens(data[episode, turn], length[episode, turn])) for data, length in parts]
        for parts in [played.dialogue[1:]]
        for turn in range(played.played[episode].sum())
    ]


def whole_ids(played, episode):
    """Every id of an episode, and where the sampled ones are."""
    openings = played.dialogue.openings
    ids, sampled = to_list(Tokens(openings.data[episode], openings.length[episode])), []
    for prompt, reply in turns_of(played, episode):
        ids += prompt + reply
        sampled += range(len(ids) - len(reply), len(ids))
    return ids, np.array(sampled)


def test_the_fixture_has_ragged_episodes_and_both_kinds_of_reply(played):
    assert len(set(played.played.sum(-1))) > 1
    assert set(played.turns.valid[played.played]) == {False, True}


def test_cached_decoding_matches_one_plain_forward_pass(experiment, actor, played):
    episodes = [whole_ids(played, episode) for episode in range(len(played.success))]
    hidden, _ = jax.jit(experiment.rollout.decoder.run)(actor, stack_rows([e[0] for e in episodes]))
    logits = np.asarray(language_logits(actor, hidden), float) / experiment.config.train.temperature
    log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for episode, (ids, sampled) in enumerate(episodes):
        before, mask = log_probs[episode, sampled - 1], played.dialogue.replies.mask[episode]
        chosen = before[np.arange(len(sampled)), np.array(ids)[sampled]]
        np.testing.assert_allclose(played.turns.log_probs[episode][mask], chosen, atol=1e-4)
        entropies = -(np.exp(before) * before).sum(-1)
        np.testing.assert_allclose(played.turns.entropies[episode][mask], entropies, atol=1e-4)


def test_the_trainer_finds_the_samplers_log_probs(experiment, actor, played):
    scorer = experiment.learner.scorer

    @jax.jit
    def score(dialogue):
        sequences = gather_sequences(dialogue, experiment.rollout.layout, rows_per_prefix=4)
        hidden = hidden_states(scorer.decoder, actor, sequences)
        return reply_log_probs(actor, hidden, sequences, scorer.vocab_size, scorer.temperature)

    np.testing.assert_allclose(score(played.dialogue), played.turns[:2], atol=1e-4)


def test_chunked_logits_give_the_same_scores(experiment, actor, played, monkeypatch):
    monkeypatch.setattr("ragen_jax.rollout.sequences._LOGITS_PER_CHUNK", 2**16)
    test_the_trainer_finds_the_samplers_log_probs(experiment, actor, played)


def test_episodes_read_as_chats_and_replies_end_at_the_first_stop(experiment, played):
    tokenizer, cap = experiment.tokenizer, experiment.rollout.layout.reply
    turn = r"<\|user\|>[^<]+<\|end\|><\|assistant\|><think>"
    for episode in range(len(played.success)):
        ids, _ = whole_ids(played, episode)
        assert re.match(rf"<\|system\|>.+?<\|end\|>{turn}", tokenizer.decode(ids), re.DOTALL)
        for index, (prompt, reply) in enumerate(turns_of(played, episode)):
            assert not re.search(r"</answer>|<\|end\|>", tokenizer.decode(reply[:-1]))
            assert len(reply) == cap or re.search(r"</answer>|<\|end\|>", tokenizer.decode(reply))
            if index:
                last = turns_of(played, episode)[index - 1][1][-1]
                assert re.search(rf"^[^|]*<\|end\|>{turn}$", tokenizer.decode([last, *prompt]))


def test_a_group_shares_its_start_but_not_its_samples(played):
    first = [turns_of(played, episode)[0] for episode in range(8)]
    assert first[0][0] == first[3][0] != first[4][0]
    assert len({tuple(reply) for _, reply in first[:4]}) > 1


def test_an_invalid_reply_costs_the_penalty(played):
    expected = np.where(played.played & ~played.turns.valid, -0.1, 0)
    np.testing.assert_allclose(played.turns.penalties, expected)


def test_an_episode_does_not_depend_on_its_row(play, played):
    # Groups 0 and 1 are lakes; one group later, group 1 takes the first rows.
    moved = play(first_group=1)
    assert [turns_of(moved, e) for e in range(4)] == [turns_of(played, e) for e in range(4, 8)]


def test_a_full_context_ends_an_episode_as_truncated(experiment, play, played):
    layout = replace(experiment.rollout.layout, own=40)
    short = play(replace(experiment.rollout, layout=layout))
    assert not played.truncated.any() and short.truncated.any()
    for episode, truncated in enumerate(short.truncated):
        ids, whole = whole_ids(short, episode)[0], whole_ids(played, episode)[0]
        assert len(ids) <= layout.prefix + layout.own
        assert ids == whole[: len(ids)]
        assert truncated or ids == whole
