// Edits and penalties. Past one copy of the row, the work follows the history, not the vocabulary.

void penalize_occurrences(std::span<float> scores, std::span<const int32_t> history,
                          int64_t prompt_length, float repetition, float presence,
                          float frequency) {
  // Per token: bit 0 says that it occurred, the rest count it in the output. All zero between
  // calls.
  int32_t* marks = scratch<int32_t, struct Marks>(scores.size());
  for (int64_t j = 0; j < std::ssize(history); ++j) {
    const int32_t token = history[j];
    if (within(token, scores.size())) marks[token] = (marks[token] | 1) + 2 * (j >= prompt_length);
  }
  for (const int32_t token : history) {
    if (!within(token, scores.size()) || !marks[token]) continue;
    const int32_t count = std::exchange(marks[token], 0) / 2;
    float& score = scores[token];
    score = score < 0 ? score * repetition : score / repetition;
    if (count) score -= frequency * count + presence;
  }
}

void ban_repeated_ngrams(std::span<float> scores, std::span<const int32_t> history, int64_t size) {
  if (size > std::ssize(history)) return;
  const auto suffix = history.last(size - 1);
  for (int64_t j = size - 1; j < std::ssize(history); ++j) {
    const bool repeats = std::equal(suffix.rbegin(), suffix.rend(), history.rend() - j);
    if (repeats && within(history[j], scores.size())) scores[history[j]] = -kInfinity;
  }
}

void penalize(In<void, 2> logits, Ints rows, In<int32_t, 2> ids, Ints slots, Ints lengths,
              Ints prompt_lengths, Floats repetition, Floats presence, Floats frequency,
              Ints ngram_size, In<int32_t, 2> edit_ids, In<float, 2> edits, int32_t vocab_size,
              Out<float, 2> scores) {
  expect_to_fill(scores.data, scores.shape[0] * vocab_size * sizeof(float));
  for_each_logits_row(logits, rows, [&](int64_t i, const auto* x) {
    const std::span<float> row(scores.at(i), vocab_size);
    for (int64_t v = 0; v < vocab_size; v += kLanes) {
      store(&row[v], vocab_size - v, load(x + v, vocab_size - v));
    }
    for (int64_t e = 0; e < edit_ids.shape[1]; ++e) {
      if (within(edit_ids(i, e), vocab_size)) row[edit_ids(i, e)] += edits(i, e);
    }
    if (!within(slots(i), ids.shape[0])) return;
    const std::span history(ids.at(slots(i)), clip(lengths(i), 0, ids.shape[1]));
    if (repetition(i) != 1 || presence(i) != 0 || frequency(i) != 0) {
      penalize_occurrences(row, history, prompt_lengths(i), repetition(i), presence(i),
                           frequency(i));
    }
    if (ngram_size(i) > 0) ban_repeated_ngrams(row, history, ngram_size(i));
  });
}
