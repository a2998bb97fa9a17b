// How much two normalised pictures differ, cell by cell. Included by target.cpp alone.

// Each row of cells is first reduced down its columns, which vectorises whatever the width.
void compare(const Comparison& job) {
  const int width = job.width, across = (width + kCell - 1) / kCell;
  float *__restrict sums = job.scratch, *__restrict tops = job.scratch + width;
  const auto larger = [](float a, float b) { return a > b ? a : b; };
  for (int y = 0; y < job.height; y += kCell) {
    float *peaks = job.peaks + y / kCell * across, *means = job.means + y / kCell * across;
    clear(means, across);
    clear(tops, width);
    for (int c = 0; c < job.channels; ++c) {
      clear(sums, width);
      for (int row = y; row < smaller(y + kCell, job.height); ++row) {
        const size_t at = (size_t(c) * job.height + row) * width;
        for (int x = 0; x < width; ++x) {
          const float change = job.frame[at + x] - job.before[at + x];
          sums[x] += change;
          tops[x] = larger(tops[x], __builtin_fabsf(change));
        }
      }
      for (int cell = 0; cell < across; ++cell) {
        float sum = 0;
        for (int x = cell * kCell; x < smaller((cell + 1) * kCell, width); ++x) sum += sums[x];
        means[cell] = larger(means[cell], __builtin_fabsf(sum) / (kCell * kCell));
      }
    }
    clear(peaks, across);
    for (int x = 0; x < width; ++x) peaks[x / kCell] = larger(peaks[x / kCell], tops[x]);
  }
}
