//! Telling from the environment what started this process, and as which rank.

use crate::comm::error::{CommError, Result};

/// Slurm numbers its batch, extern and interactive steps from here up. They are shells, not ranks.
const SLURM_SPECIAL_STEPS: usize = 0xffff_fff0;

/// A program that starts ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StarterKind {
    /// Our own launcher.
    Rankwise,
    /// PyTorch's `torchrun`.
    Torchrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// Any other server of PMI-1, such as MPICH's `mpiexec` or `srun --mpi=pmi2`.
    Pmi,
    /// `srun` with more than one task.
    Slurm,
}

/// What the starter of this process says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Starter {
    /// Which starter it is.
    pub kind: StarterKind,
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks in the job.
    pub n_ranks: usize,
    pub(super) node_rank: usize,
    /// Whether all ranks are known to be on this node.
    pub(super) is_local: bool,
    /// Present for the starters that serve PMI-1.
    pub(super) pmi_fd: Option<i32>,
    /// Tells this attempt of this job from any other that runs now.
    pub(super) attempt: String,
}

impl Starter {
    /// The starter of this process, or `None` if it was not started as a rank. This only reads the environment.
    pub fn detect() -> Result<Option<Self>> {
        Self::from_variables(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Starters run inside each other, so the innermost that is likely comes first.
    fn from_variables(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        use StarterKind::{OpenMpi, Pmi, Rankwise, Slurm, Torchrun};
        let has = |name| get(name).is_some();
        let optional = |name| get(name).and_then(|value| value.parse::<usize>().ok());
        let is_srun_step = optional("SLURM_STEP_ID").is_some_and(|step| step < SLURM_SPECIAL_STEPS)
            && optional("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks > 1)
            && !has("SLURM_PTY_PORT");

        let (kind, [rank, size, local_size], attempt): (_, _, &[&str]) = if has("RANKWISE_JOB") && has("PMI_FD") {
            (Rankwise, ["PMI_RANK", "PMI_SIZE", "LOCAL_WORLD_SIZE"], &[])
        } else if has("TORCHELASTIC_RUN_ID") {
            let attempt = &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"];
            (Torchrun, ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"], attempt)
        } else if has("OMPI_COMM_WORLD_SIZE") {
            let attempt = &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"];
            (OpenMpi, ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"], attempt)
        } else if has("PMI_FD") {
            (Pmi, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"], &[])
        } else if is_srun_step {
            let attempt = &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
            (Slurm, ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"], attempt)
        } else {
            return Ok(None);
        };

        let number = |name| {
            optional(name).ok_or_else(|| {
                let value = get(name).map_or("not set".into(), |value| format!("{value:?}"));
                CommError::Invalid(format!("this process seems to be a rank ({kind:?}), but {name} is {value}"))
            })
        };
        let (n_ranks, this) = (number(size)?, number(rank)?);
        if this >= n_ranks {
            return Err(CommError::Invalid(format!("{rank} is {this}, which is not below {size}, {n_ranks}")));
        }
        let serves_pmi = matches!(kind, Rankwise | Pmi);
        Ok(Some(Self {
            kind,
            rank: this,
            n_ranks,
            node_rank: optional("GROUP_RANK").filter(|_| matches!(kind, Rankwise | Torchrun)).unwrap_or(0),
            is_local: optional(local_size) == Some(n_ranks),
            pmi_fd: serves_pmi.then(|| number("PMI_FD")).transpose()?.map(|fd| fd.try_into().unwrap_or(i32::MAX)),
            attempt: format!("{kind:?} {:?}", attempt.iter().map(|name| get(name)).collect::<Vec<_>>()),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::StarterKind::*;
    use super::*;

    const OURS: &str = "RANKWISE_JOB=j PMI_FD=5 PMI_RANK=1 PMI_SIZE=2 LOCAL_WORLD_SIZE=1 GROUP_RANK=1";
    const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3";
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4";
    const HYDRA: &str = "PMI_FD=6 PMI_RANK=4 PMI_SIZE=5";
    const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6";

    /// The first setting of a variable counts.
    fn detect(variables: &str) -> Result<Option<Starter>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Starter::from_variables(&|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn the_innermost_starter_wins() {
        let nested = [OURS, TORCHRUN, MPIRUN, HYDRA, SRUN];
        for (depth, kind) in [Rankwise, Torchrun, OpenMpi, Pmi, Slurm].into_iter().enumerate() {
            let starter = detect(&nested[depth..].join(" ")).unwrap().unwrap();
            assert_eq!((starter.kind, starter.rank, starter.n_ranks), (kind, depth + 1, depth + 2));
            assert_eq!(starter.is_local, kind == Torchrun);
        }
    }

    #[test]
    fn shells_inside_an_allocation_are_no_ranks() {
        for variables in [
            "RANK=0 WORLD_SIZE=2".into(),
            "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=8".into(),
            format!("SLURM_STEP_ID=4294967290 {SRUN}"),
            format!("SLURM_STEP_NUM_TASKS=1 {SRUN}"),
            format!("SLURM_PTY_PORT=1 {SRUN}"),
        ] {
            assert_eq!(detect(&variables), Ok(None), "{variables}");
        }
    }

    #[test]
    fn each_job_step_and_restart_is_another_attempt() {
        let attempt = |change: &str| detect(&format!("{change} {SRUN}")).unwrap().unwrap().attempt;
        assert_eq!(attempt(""), attempt("SLURM_PROCID=0"));
        for change in ["SLURM_JOB_ID=10", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1"] {
            assert_ne!(attempt(""), attempt(change));
        }
    }

    #[test]
    fn a_broken_environment_names_the_variable() {
        for (variables, named) in
            [("PMI_FD=6 PMI_SIZE=2", "PMI_RANK is not set"), ("PMI_FD=6 PMI_SIZE=2 PMI_RANK=2", "not below")]
        {
            assert!(detect(variables).unwrap_err().to_string().contains(named));
        }
    }
}
