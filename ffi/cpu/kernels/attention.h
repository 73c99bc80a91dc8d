// Paged tree attention over atoms: how the work is shared out among the threads.

// Some segments of one atom, which make a task for each KV head.
struct Piece {
  int64_t atom, q_rows, extent;
  int64_t begin, end;    // positions
  int64_t first, count;  // the pieces of its atom
};

// Where whole atoms would leave threads idle, each segment becomes a piece. Segments are added up
// in the same order either way.
std::vector<Piece> cut_into_segments(const std::vector<Piece>& atoms, int64_t kv_heads,
                                     int64_t floats_per_piece) {
  constexpr int64_t kMostFloats = 16 << 20;
  const int64_t threads = thread_count();
  if (threads == 1 || std::ssize(atoms) * kv_heads >= 4 * threads) return atoms;
  std::vector<Piece> pieces;
  for (Piece piece : atoms) {
    piece.first = pieces.size(), piece.count = ceil_div(piece.extent - piece.begin, kSegment);
    for (; piece.begin < piece.extent; piece.begin += kSegment) {
      piece.end = piece.begin + kSegment;
      pieces.push_back(piece);
    }
  }
  return std::ssize(pieces) * kv_heads * floats_per_piece <= kMostFloats ? pieces : atoms;
}

void attend(In<float, 2> queries, In<void, 5> keys, In<void, 5> values, In<int32_t, 2> tables,
            Ints seq, Ints q_start, Ints q_len, Ints total_extent, Ints prefix,
            In<int32_t, 2> masks, int32_t layer, int32_t q_heads, int32_t /*q_block*/, float scale,
            float cap, int32_t window, Out<float, 2> y) {
  const int64_t kv_heads = values.shape[2], group = q_heads / kv_heads, width = values.shape[4];
  const int64_t head_size = queries.shape[1] / q_heads;
  if (!within(layer, values.shape[0])) throw std::invalid_argument("the cache has no such layer");
  const Softmax softmax{scale, cap, window > 0 ? window : INT32_MAX};

  std::vector<Piece> atoms;
  int64_t floats = 0;  // of the mixes of the largest piece
  for (int64_t atom = 0; atom < seq.shape[0]; ++atom) {
    if (!within(seq(atom), tables.shape[0]) || !within(q_start(atom), y.shape[0])) continue;
    const int64_t q_rows = clip(q_len(atom), 0, y.shape[0] - q_start(atom));
    const int64_t extent = clip(total_extent(atom), 0, tables.shape[1] * kBlock);
    if (!q_rows || !extent || !values) continue;
    const int64_t oldest = std::ranges::min(std::span(prefix.at(q_start(atom)), q_rows));
    const int64_t begin = clip(oldest - softmax.window, 0, extent - 1) / kSegment * kSegment;
    atoms.push_back({atom, q_rows, extent, begin, extent, std::ssize(atoms), 1});
    floats = std::max(floats, Mixes::floats(q_rows * group, width));
  }
  const std::vector<Piece> pieces = cut_into_segments(atoms, kv_heads, floats);
  const int64_t per_head = pieces.size(), tasks = kv_heads * per_head;
  const bool cut = pieces.size() > atoms.size();
  float* board = scratch<float, struct Board>(cut ? tasks * floats : 0);
  std::vector<std::atomic<int64_t>> finished(cut ? tasks : 0);

  // The tasks of one head are neighbours, so a prompt's keys stay in the thread's cache.
  with_type(keys.dtype, [&]<class T>(T) {
    auto pages_of = [&](int64_t task) -> HeadPages<T> {
      const Piece& piece = pieces[task % per_head];
      return {keys.as<const T>(), values.as<const T>(), tables.at(seq(piece.atom)), layer,
              task / per_head,    piece.extent};
    };
    parallel_for(tasks, [&](int64_t task) {
      const Piece& piece = pieces[task % per_head];
      const HeadPages<T> pages = pages_of(task);
      const Tiling tiles{piece.q_rows * group};
      auto row_of = [&](int64_t i) { return q_start(piece.atom) + i / group; };
      auto column_of = [&](int64_t i) { return (pages.head * group + i % group) * head_size; };

      Input<T>* packed = scratch<Input<T>, struct PackedQueries>(tiles.rows * width);
      Sight* sights = scratch<Sight, struct Sights>(tiles.rows);
      tiles.for_each([&](int64_t first, int64_t height) {
        for (int64_t i = first; i < first + height; ++i) {
          const int64_t row = row_of(i);
          pack_row<T>(packed + first * width, height, i - first, queries.at(row, column_of(i)),
                      head_size);
          sights[i] = {
              clip(prefix(row), 0, piece.extent), piece.extent, {masks.at(row), masks.at(row + 1)}};
        }
      });

      Mixes mixes{cut ? board + task * floats : scratch<float, struct OwnMixes>(floats), width};
      mixes.clear(tiles.rows);
      for (int64_t begin = piece.begin; begin < piece.end; begin += kSegment) {
        const bool last = begin + kSegment >= piece.end;
        const int64_t next = last ? (task + 1) % tasks : task;
        const int64_t next_begin = last ? pieces[next % per_head].begin : begin + kSegment;
        const Segment<T> segment{pages, begin, pages_of(next).list(&HeadPages<T>::key, next_begin)};
        tiles.for_each([&](int64_t first, int64_t height) {
          segment.attend(packed + first * width, {sights + first, size_t(height)}, softmax,
                         mixes.from(first));
        });
      }

      if (cut) {  // whoever finishes an atom's last piece adds them all up
        const int64_t lead = pages.head * per_head + piece.first;
        if (++finished[lead] < piece.count) return;
        mixes.data = board + lead * floats;
        for (int64_t i = 1; i < piece.count; ++i) {
          mixes.absorb({mixes.data + i * floats, width}, tiles.rows);
        }
      }
      for (int64_t i = 0; i < tiles.rows; ++i) {
        float* output = y.at(row_of(i), column_of(i));
        for (int64_t d = 0; d < head_size; d += kLanes) {
          store(output + d, head_size - d, load(mixes.sums(i) + d) / mixes.total(i));
        }
      }
    });
  });
}
