//! How a job's ranks divide the model and the requests.

mod setup;
#[cfg(test)]
mod tests;

use std::fmt;

pub(super) use self::setup::{Placement, RankPlan, Setup};
use super::RuntimeError;
use crate::model::{ModelConfig, ModelError, Shard};

/// The options that give the sizes, in order.
const OPTIONS: [&str; 3] = ["--tp", "--pp", "--dp"];
/// How many other plans a refusal offers.
const OFFERS: usize = 3;

/// Tensor × pipeline × data, and each rank's seat in that grid. One device is a plan of one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParallelPlan {
    sizes: [usize; 3],
    /// The ranks by replica, then stage, then shard. Rank 0 is the first.
    grid: Vec<usize>,
    /// Each rank's node.
    nodes: Vec<usize>,
}

/// One rank's place in a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Seat {
    pub replica: usize,
    pub stage: usize,
    /// Its rank in its tensor group.
    pub shard: usize,
}

impl ParallelPlan {
    /// The plan for ranks on `nodes`, which has any label for each rank's node.
    ///
    /// `wanted` are the tensor, pipeline and data sizes, with 0 for one to choose. Then tensor groups are as large as
    /// fits every node, stages take the ranks that are left, and there are replicas only if both of those are given.
    /// A plan that does not add up, or that the `model` cannot be split for, is refused with the nearest that work.
    pub fn resolve(wanted: [usize; 3], nodes: &[usize], model: Option<&ModelConfig>) -> Result<Self, RuntimeError> {
        let (n_ranks, by_node) = (nodes.len(), crate::comm::Placement::new(nodes).nodes);
        let check = |sizes| model.map_or(Ok(()), |model| shard_of(model, sizes, 0, 0).map(drop));
        let choices = choices(wanted, &by_node);
        if let Some(&sizes) = choices.iter().find(|&&sizes| check(sizes).is_ok()) {
            return Ok(Self { sizes, grid: tensor_groups(&by_node, sizes[0]), nodes: nodes.into() });
        }
        let problem = match choices.first().map(|&sizes| check(sizes)) {
            Some(Err(error)) => error.to_string(),
            _ if n_ranks == 0 => return Err(RuntimeError::Config("a plan needs at least one rank".into())),
            _ => format!("{} does not fit {n_ranks} ranks, which must be tensor × pipeline × data", options(wanted, 0)),
        };
        let near = choices.first().copied().unwrap_or(wanted);
        let mut others: Vec<_> = plans_of(n_ranks).filter(|&sizes| check(sizes).is_ok()).collect();
        others.sort_by(|a, b| distance(*a, near).total_cmp(&distance(*b, near)));
        let offers: Vec<_> = others.iter().take(OFFERS).map(|&sizes| options(sizes, 1)).collect();
        Err(RuntimeError::Config(format!("{problem}; the nearest plans that work are: {}", offers.join(", or "))))
    }

    /// The tensor, pipeline and data sizes.
    pub fn sizes(&self) -> [usize; 3] {
        self.sizes
    }

    /// The number of ranks.
    pub fn n_ranks(&self) -> usize {
        self.grid.len()
    }

    /// The ranks that share the layers of one stage of one replica, in the order of their shards.
    ///
    /// # Panics
    /// If the plan has no such stage or replica.
    pub fn tensor_group(&self, replica: usize, stage: usize) -> &[usize] {
        let [tensor, stages, _] = self.sizes;
        assert!(stage < stages);
        &self.grid[(replica * stages + stage) * tensor..][..tensor]
    }

    pub(super) fn seat(&self, rank: usize) -> Seat {
        let ([tensor, stages, _], at) = (self.sizes, self.grid.iter().position(|&seated| seated == rank));
        let at = at.expect("every rank has a seat");
        Seat { replica: at / tensor / stages, stage: at / tensor % stages, shard: at % tensor }
    }

    /// The rank's place among those on its node.
    fn place_on_node(&self, rank: usize) -> usize {
        self.nodes[..rank].iter().filter(|&&node| node == self.nodes[rank]).count()
    }
}

/// One line, such as `8 ranks on 2 nodes: tensor 4 × pipeline 2 × data 1`.
impl fmt::Display for ParallelPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([tensor, pipeline, data], n_ranks) = (self.sizes, self.n_ranks());
        write!(f, "{n_ranks} {}", if n_ranks == 1 { "rank" } else { "ranks" })?;
        if let nodes @ 2.. = crate::comm::Placement::new(&self.nodes).nodes.len() {
            write!(f, " on {nodes} nodes")?;
        }
        write!(f, ": tensor {tensor} × pipeline {pipeline} × data {data}")?;
        let spans = |group: &[usize]| group.iter().any(|&rank| self.nodes[rank] != self.nodes[group[0]]);
        if self.grid.chunks(tensor).any(spans) {
            write!(f, "; a tensor group spans nodes")?;
        }
        Ok(())
    }
}

fn shard_of(
    model: &ModelConfig,
    [tensor, stages, _]: [usize; 3],
    stage: usize,
    shard: usize,
) -> Result<Shard, ModelError> {
    Shard::new(model, shard, tensor)?.in_stage(model, stage, stages)
}

/// Every plan of this many ranks, with the largest tensor groups and then the most stages first.
fn plans_of(n_ranks: usize) -> impl Iterator<Item = [usize; 3]> {
    let divisors = |number: usize| (1..=number).rev().filter(move |&divisor| number.is_multiple_of(divisor));
    divisors(n_ranks).flat_map(move |tensor| {
        divisors(n_ranks / tensor).map(move |stages| [tensor, stages, n_ranks / tensor / stages])
    })
}

/// The plans that `wanted` may mean, best first: tensor groups that fill the nodes, then ones that span them.
fn choices(mut wanted: [usize; 3], by_node: &[Vec<usize>]) -> Vec<[usize; 3]> {
    if wanted[..2].contains(&0) {
        wanted[2] = wanted[2].max(1);
    }
    let agrees = |sizes: &[usize; 3]| sizes.iter().zip(wanted).all(|(&size, wanted)| wanted == 0 || size == wanted);
    let mut plans: Vec<_> = plans_of(by_node.iter().map(Vec::len).sum()).filter(agrees).collect();
    let fills_nodes = |[tensor, ..]: &[usize; 3]| by_node.iter().all(|ranks| ranks.len().is_multiple_of(*tensor));
    plans.truncate(plans.iter().position(fills_nodes).map_or(usize::MAX, |best| best + 1));
    plans.reverse();
    plans
}

/// All ranks, a tensor group after another. Each node forms what groups it can, and the ranks left over form the rest.
fn tensor_groups(by_node: &[Vec<usize>], size: usize) -> Vec<usize> {
    let seated = by_node.iter().enumerate().map(|(node, ranks)| ranks.iter().map(move |&rank| (node, rank)));
    let seated: Vec<Vec<_>> = seated.map(Iterator::collect).collect();
    let left_over: Vec<_> = seated.iter().flat_map(|ranks| ranks.chunks_exact(size).remainder()).copied().collect();
    let mut groups: Vec<_> = seated.iter().chain([&left_over]).flat_map(|ranks| ranks.chunks_exact(size)).collect();
    groups.sort();
    groups.into_iter().flatten().map(|&(_, rank)| rank).collect()
}

/// By what factors `sizes` differ from `near`, where 0 stands for any. Stages cost less than replicas, which do not
/// make the model fit.
fn distance(sizes: [usize; 3], near: [usize; 3]) -> f64 {
    let factor = |(size, near): (usize, usize)| if near == 0 { 0.0 } else { (size as f64 / near as f64).ln().abs() };
    sizes.into_iter().zip(near).map(factor).sum::<f64>() + 1e-3 * (sizes[2] as f64).ln()
}

/// The sizes above `unsaid`, as options.
fn options(sizes: [usize; 3], unsaid: usize) -> String {
    let said = OPTIONS.iter().zip(sizes).filter(|&(_, size)| size > unsaid);
    let words: Vec<_> = said.map(|(option, size)| format!("{option} {size}")).collect();
    if words.is_empty() { "-n 1".into() } else { words.join(" ") }
}
