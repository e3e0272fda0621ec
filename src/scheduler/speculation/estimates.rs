//! Running estimates of how often guesses are right, and of how long steps take.

/// Guesses are sorted into this many classes, by how sure their source is.
pub(super) const CLASSES: usize = 8;

/// The chance that a guess of each class is right, if those before it are.
#[derive(Clone)]
pub(super) struct Odds {
    chances: [f32; CLASSES],
    weights: [f32; CLASSES],
}

impl Odds {
    /// The number of guesses that a starting value is worth.
    const FIRST_WEIGHT: f32 = 4.0;
    /// About how many guesses of a class are remembered.
    const MEMORY: f32 = 24.0;

    pub fn new(chances: [f32; CLASSES]) -> Self {
        Self { chances, weights: [Self::FIRST_WEIGHT; CLASSES] }
    }

    /// The same chances, held loosely.
    pub fn fork(&self) -> Self {
        Self::new(self.chances)
    }

    pub fn chance(&self, class: usize) -> f32 {
        self.chances[class]
    }

    /// Counts a guess here and in the odds of `all` sequences.
    pub fn record(&mut self, all: &mut Self, class: usize, right: bool) {
        for odds in [self, all] {
            odds.weights[class] = Self::MEMORY.min(odds.weights[class] + 1.0);
            odds.chances[class] += (f32::from(right) - odds.chances[class]) / odds.weights[class];
        }
    }
}

/// The time of a step, as a line in its rows.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub fixed: f64,
    pub per_row: f64,
}

impl Cost {
    /// What is assumed until steps of several sizes have been timed: 32 rows cost as much as reading the weights.
    pub const USUAL: Self = Self { fixed: 1.0, per_row: 1.0 / 32.0 };

    pub fn of(self, rows: f64) -> f64 {
        self.fixed + self.per_row * rows
    }

    pub fn scaled(self, factor: f64) -> Self {
        Self { fixed: self.fixed * factor, per_row: self.per_row * factor }
    }
}

/// A least-squares line through the times of recent steps.
#[derive(Default)]
pub(super) struct Timings {
    seen: u64,
    weight: f64,
    mean_rows: f64,
    mean_time: f64,
    variance: f64,
    covariance: f64,
}

impl Timings {
    /// The first steps touch memory and capture graphs, so they are left out.
    const COLD_STEPS: u64 = 2;
    /// About how many steps are remembered.
    const MEMORY: f64 = 64.0;

    pub fn record(&mut self, rows: f64, mut seconds: f64) {
        self.seen += 1;
        if self.seen <= Self::COLD_STEPS || seconds <= 0.0 {
            return;
        }
        // One slow step says that the machine was busy. One fast step says that it was busy before.
        match self.cost().map(|cost| cost.of(rows)) {
            Some(expected) if seconds < expected / 3.0 => *self = Self { seen: self.seen, ..Self::default() },
            Some(expected) => seconds = seconds.min(2.0 * expected),
            None => {}
        }
        self.weight = Self::MEMORY.min(self.weight + 1.0);
        let (share, rows, time) = (self.weight.recip(), rows - self.mean_rows, seconds - self.mean_time);
        self.mean_rows += share * rows;
        self.mean_time += share * time;
        self.variance = (1.0 - share) * (self.variance + share * rows * rows);
        self.covariance = (1.0 - share) * (self.covariance + share * rows * time);
    }

    pub fn cost(&self) -> Option<Cost> {
        (self.weight > 0.0).then(|| {
            // The usual slope holds as far as the steps are few, or alike in size.
            let usual = Cost::USUAL.per_row * self.mean_time / Cost::USUAL.of(self.mean_rows);
            let doubt = Self::MEMORY / self.weight;
            let slope = (self.covariance + doubt * usual) / (self.variance + doubt);
            let per_row = slope.max(usual / 4.0).min(self.mean_time / self.mean_rows);
            Cost { fixed: self.mean_time - per_row * self.mean_rows, per_row }
        })
    }
}
