// The temporal relation head, single- or multi-scale. Included by target.cpp alone.

// What one frame contributes to any tuple.
//
//   embedding  [width]                        before the ReLU
//   slot       [blocks + scale_count, hidden] the frame times each (scale, position) block of the
//                                             first layer; then, for each scale, its share of the
//                                             window's mean in the centred channels
//
// The centred rows go first, so that their share is a sum of blocks that are there anyway.
void relation_project(const Relation& head, const float* embedding, float* slot) {
  const int H = head.hidden;
  clear(slot, (head.blocks + head.scale_count) * H);
  if (head.centred) {
    add_product(head.first, embedding, 0, head.centred, true, slot);
    for (int s = 0; s < head.scale_count; ++s) {
      const RelationScale& scale = head.scales[s];
      for (int h = 0; h < H; h += W) {
        Vec sum{};
        for (int k = 0; k < scale.size; ++k) sum += load(slot + (scale.block + k) * H + h);
        store(slot + (head.blocks + s) * H + h, sum / float(head.frames));
      }
    }
  }
  add_product(head.first, embedding, head.centred, head.first.rows, true, slot);
}

// The logits of one window.
//
//   window   [frames]  each frame's slot, oldest first
//   scratch  [frames + scale_count, hidden]
//   out      [classes], padded
//
// No tuple is concatenated: its hidden layer is a sum of stored rows. Neighbouring tuples start
// alike, so the partial sums are kept, and a tuple costs about two row additions whatever its size.
// The mean over tuples and the factor min(k, C) are folded into the last layer.
void relation_predict(const Relation& head, const float* const* window, float* scratch,
                      float* out) {
  const int H = head.hidden;
  float* partial = scratch;  // row k: the bias plus the tuple's first k frames
  float* totals = scratch + head.frames * H;
  clear(totals, head.scale_count * H);
  for (int s = 0; s < head.scale_count; ++s) {
    const RelationScale& scale = head.scales[s];
    for (int h = 0; h < H; h += W) {
      Vec start = load(head.first_bias + s * H + h);
      if (head.centred)
        for (int t = 0; t < head.frames; ++t) start -= load(window[t] + (head.blocks + s) * H + h);
      store(partial + h, start);
    }
    float* total = totals + s * H;
    const int last = scale.size - 1;
    for (int i = 0; i < scale.count; ++i) {
      const int32_t* tuple = scale.tuples + i * scale.size;
      for (int k = scale.shared[i]; k <= last; ++k) {
        const float* term = window[tuple[k]] + (scale.block + k) * H;
        float* before = partial + k * H;
        if (k < last) {
#pragma GCC unroll 4
          for (int h = 0; h < H; h += W) store(before + H + h, load(before + h) + load(term + h));
        } else {
#pragma GCC unroll 4
          for (int h = 0; h < H; h += W)
            store(total + h, load(total + h) + vmax(load(before + h) + load(term + h), Vec{}));
        }
      }
    }
  }
  copy(out, head.last_bias, head.last.columns);
  add_product(head.last, totals, 0, head.last.rows, false, out);
}
