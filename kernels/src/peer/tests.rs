//! Ranks on streams of one GPU, which one thread launches in turn. Run the tests one at a time: what one frees may
//! wait for the kernels of another.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::cuda::Device;

const EPSILON: f32 = 1e-5;

struct Rank {
    exchange: Exchange,
    stream: Stream,
}

fn group(ranks: usize, hidden: usize, patience: Duration) -> Vec<Rank> {
    let (device, shape) = (Device::open(0).unwrap(), Shape { ranks, hidden, dtype: DType::Bf16 });
    let make = |rank| {
        let stream = Stream::new(&device).unwrap();
        Rank { exchange: Exchange::new(&stream, shape, rank, ranks, patience).unwrap(), stream }
    };
    let mut group: Vec<_> = (0..ranks).map(make).collect();
    let inboxes: Vec<_> = group.iter().map(|rank| rank.exchange.inbox().ptr()).collect();
    // SAFETY: the ranks are dropped together.
    group.iter_mut().for_each(|rank| unsafe { rank.exchange.connect(&inboxes, rank.exchange.blocks()) });
    group
}

/// One rank's arrays for a sum.
struct Rows {
    values: Buffer<f32>,
    weight: Buffer<f32>,
    normed: Buffer<u16>,
}

impl Rows {
    fn new(rank: &Rank, values: &[f32], weight: &[f32]) -> Self {
        let [values, weight] = [values, weight].map(|values| Buffer::from_slice(&rank.stream, values).unwrap());
        let normed = Buffer::zeroed(&rank.stream, values.len()).unwrap();
        rank.stream.synchronize().unwrap();
        Self { values, weight, normed }
    }

    fn sum(&self, rank: &Rank) -> Result<()> {
        let (residual, weight, normed) = (self.values.ptr(), self.weight.ptr(), self.normed.ptr());
        let norm = RmsNorm { residual, weight, normed, epsilon: EPSILON };
        // SAFETY: the arrays have that many rows, and freeing them waits for the device.
        unsafe { rank.exchange.sum_and_norm(&rank.stream, self.values.len() / self.weight.len(), true, norm) }
    }
}

fn check_sum(group: &[Rank], rows: usize, random: &mut StdRng) {
    let hidden = group[0].exchange.shape.hidden;
    let mut draw = |len| (0..len).map(|_| random.random_range(-1f32..1.0).powi(5) * 100.0).collect::<Vec<_>>();
    let (weight, terms): (_, Vec<_>) = (draw(hidden), group.iter().map(|_| draw(rows * hidden)).collect());
    let arrays: Vec<_> = group.iter().zip(&terms).map(|(rank, terms)| Rows::new(rank, terms, &weight)).collect();
    group.iter().zip(&arrays).for_each(|(rank, arrays)| arrays.sum(rank).unwrap());

    let sums: Vec<f32> = (0..rows * hidden).map(|at| terms.iter().map(|terms| terms[at]).sum()).collect();
    let normed = arrays[0].normed.to_vec(&group[0].stream).unwrap();
    for (rank, arrays) in group.iter().zip(&arrays) {
        assert!(arrays.values.to_vec(&rank.stream).unwrap() == sums, "{rows} rows of {hidden}");
        assert!(arrays.normed.to_vec(&rank.stream).unwrap() == normed, "{rows} rows of {hidden}");
    }
    for (sums, normed) in sums.chunks(hidden).zip(normed.chunks(hidden)) {
        let scale = (sums.iter().map(|sum| sum * sum).sum::<f32>() / hidden as f32 + EPSILON).sqrt().recip();
        for ((sum, weight), &bits) in sums.iter().zip(&weight).zip(normed) {
            let (got, expected) = (half::bf16::from_bits(bits).to_f32(), sum * scale * weight);
            assert!((got - expected).abs() <= expected.abs() / 250.0 + 1e-30, "{got} for {expected}");
        }
    }
}

fn check_gather(group: &[Rank], words: usize, random: &mut StdRng) {
    let all: Vec<u32> = (0..group.len() * words).map(|_| random.random()).collect();
    let own_part = |(index, rank): (usize, &Rank)| {
        let buffer = Buffer::zeroed(&rank.stream, all.len()).unwrap();
        buffer.write(&rank.stream, index * words, &all[index * words..][..words]).unwrap();
        rank.stream.synchronize().unwrap();
        buffer
    };
    let buffers: Vec<_> = group.iter().enumerate().map(own_part).collect();
    for (rank, buffer) in group.iter().zip(&buffers) {
        // SAFETY: the buffer has that many words for each rank.
        unsafe { rank.exchange.gather(&rank.stream, buffer.ptr(), words) }.unwrap();
    }
    assert!(group.iter().zip(&buffers).all(|(rank, buffer)| buffer.to_vec(&rank.stream).unwrap() == all));
}

#[test]
#[ignore = "needs a GPU"]
fn every_rank_gets_the_sum_in_rank_order_and_all_the_words() {
    let random = &mut StdRng::seed_from_u64(0);
    for (ranks, hidden) in [(2, 4096), (2, 8192), (3, 72), (4, 2600), (8, 1024)] {
        let group = group(ranks, hidden, Duration::from_secs(20));
        for (rows, words) in [(1, 1), (19, 5001), (2, 128)] {
            check_sum(&group, rows, random);
            check_sum(&group, 1, random);
            check_gather(&group, words, random);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_long_message_passes_in_pieces() {
    let (group, random) = (group(4, 1024, Duration::from_secs(20)), &mut StdRng::seed_from_u64(1));
    let capacity = group[0].exchange.capacity();
    check_sum(&group, capacity / 1024 + 2, random);
    check_gather(&group, capacity + 3, random);
}

/// Each sum doubles the values, so one that took an earlier packet would show.
#[test]
#[ignore = "needs a GPU"]
fn graphs_replay_while_the_epoch_wraps() {
    let group = group(2, 64, Duration::from_secs(20));
    let prepare = |rank: &Rank| {
        rank.exchange._epochs.write(&rank.stream, 0, &vec![u32::MAX - 20; rank.exchange.blocks]).unwrap();
        let rows = Rows::new(rank, &[1.0; 3 * 64], &[1.0; 64]);
        (rank.stream.capture(|| (0..7).try_for_each(|_| rows.sum(rank))).unwrap(), rows)
    };
    let prepared: Vec<_> = group.iter().map(prepare).collect();
    for (rank, (graph, _)) in group.iter().zip(&prepared).cycle().take(2 * 9) {
        // SAFETY: the rows outlive the reads below.
        unsafe { graph.launch(&rank.stream) }.unwrap();
    }
    for (rank, (_, rows)) in group.iter().zip(&prepared) {
        assert_eq!(rows.values.to_vec(&rank.stream).unwrap(), [2f32.powi(7 * 9); 3 * 64]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_packet_that_no_message_covers_is_renewed_in_its_turn() {
    let (group, random) = (group(2, 64, Duration::from_secs(20)), &mut StdRng::seed_from_u64(2));
    (0..10).for_each(|_| check_gather(&group, 2, random));
    let (inbox, capacity) = (group[0].exchange.inbox(), group[0].exchange.capacity());
    let packets = inbox.read(&group[0].stream, capacity, 7).unwrap();
    assert_eq!(packets.iter().map(|packet| packet >> 32).collect::<Vec<_>>(), [10, 10, 4, 6, 8, 10, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn an_absent_rank_is_named_and_a_rank_that_gave_up_sends_nothing() {
    let group = group(3, 4096, Duration::from_millis(50));
    let arrays: Vec<_> = group.iter().map(|rank| Rows::new(rank, &[1.0; 4096], &[1.0; 4096])).collect();
    let named = |rank: &Rank| {
        let started = Instant::now();
        while rank.exchange.signals().late_rank().is_none() && started.elapsed() < GRACE / 2 {
            std::thread::yield_now();
        }
        rank.exchange.signals().give_up();
        rank.stream.synchronize().unwrap();
        rank.exchange.signals().late_rank()
    };
    [0, 2, 0, 2].into_iter().for_each(|rank| arrays[rank].sum(&group[rank]).unwrap());
    assert_eq!([named(&group[0]), named(&group[2])], [Some(1); 2]);

    // What they sent before they gave up is good. Their second sums never leave.
    arrays[1].sum(&group[1]).unwrap();
    assert_eq!(arrays[1].values.to_vec(&group[1].stream).unwrap(), [3.0; 4096]);
    arrays[1].sum(&group[1]).unwrap();
    assert!(matches!(named(&group[1]), Some(0 | 2)));
}
