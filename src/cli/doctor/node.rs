//! The checks that one node makes of itself.

use std::io::Write;

use indicatif::HumanBytes;
use nix::unistd::{AccessFlags, access};
use rankwise::backend::cuda::has_nccl;
use rankwise_kernels::cuda::{Device, Library};
use serde::{Deserialize, Serialize};

/// The result of one check.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub text: String,
    /// What to do about it, if it is a fault.
    pub cure: Option<String>,
}

impl Finding {
    pub fn fine(text: impl ToString) -> Self {
        Self { text: text.to_string(), cure: None }
    }

    pub fn fault(text: impl ToString, cure: impl ToString) -> Self {
        Self { text: text.to_string(), cure: Some(cure.to_string()) }
    }

    pub fn print(&self) -> std::io::Result<()> {
        let (mut stdout, mark) = (std::io::stdout().lock(), if self.cure.is_some() { "FAULT" } else { "ok" });
        writeln!(stdout, "  {mark:5}  {}", self.text.replace('\n', "\n       "))?;
        self.cure.iter().filter(|cure| !cure.is_empty()).try_for_each(|cure| writeln!(stdout, "         cure: {cure}"))
    }
}

/// What a node has found out.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub gpus: usize,
    pub has_nccl: bool,
    pub findings: Vec<Finding>,
}

pub fn examine() -> Report {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut findings = vec![Finding::fine(format!("rankwise {}, {cores} cores", env!("CARGO_PKG_VERSION")))];
    let gpus = match Device::count() {
        Ok(0) => {
            findings.push(why_no_gpu());
            0
        }
        Ok(gpus) => gpus,
        Err(error) => {
            findings.push(Finding::fault(error, "check nvidia-smi; after a driver update, reboot the node"));
            0
        }
    };
    findings.extend((0..gpus).map(check_gpu));
    if gpus > 0 {
        let libraries = [(Library::Nvrtc, "nvidia-cuda-nvrtc"), (Library::CublasLt, "nvidia-cublas")];
        findings.extend(libraries.map(|(it, package)| check_library(it.file_name(), it.is_present(), package)));
    }
    Report { gpus, has_nccl: gpus > 0 && has_nccl(), findings }
}

fn why_no_gpu() -> Finding {
    if !Device::is_installed() {
        Finding::fine("no NVIDIA GPU, so models run on the CPU (a container gets GPUs with `--gpus all`)")
    } else if !Library::Driver.is_present() {
        Finding::fault(
            format!("there is an NVIDIA device, but {} cannot be loaded", Library::Driver.file_name()),
            "install the driver's libraries, or add their folder to LD_LIBRARY_PATH",
        )
    } else {
        let cure = match std::env::var("CUDA_VISIBLE_DEVICES") {
            Ok(visible) => format!("CUDA_VISIBLE_DEVICES is {visible:?}: unset it, or name GPUs that exist"),
            Err(_) => "check nvidia-smi; under Slurm, ask for GPUs with --gpus-per-node".into(),
        };
        Finding::fault("the NVIDIA driver shows no GPU", cure)
    }
}

fn check_gpu(ordinal: usize) -> Finding {
    match Device::open(ordinal).and_then(|device| Ok((device.name()?, device.memory()?))) {
        Ok((name, (free, total))) => {
            let (is_taken, free, total) = (free < total / 2, HumanBytes(free as u64), HumanBytes(total as u64));
            let text = format!("GPU {ordinal}: {name}, {free} of {total} free");
            Finding {
                text,
                cure: is_taken.then(|| "end the processes that nvidia-smi lists on it, or leave it out".into()),
            }
        }
        Err(error) => {
            Finding::fault(format!("GPU {ordinal}: {error}"), "leave it out with CUDA_VISIBLE_DEVICES or gpus=")
        }
    }
}

pub fn check_library(file: &str, is_present: bool, package: &str) -> Finding {
    if is_present {
        return Finding::fine(format!("{file} loads"));
    }
    let cure = format!("install it, as with `pip install {package}`, and add its folder to LD_LIBRARY_PATH");
    Finding::fault(format!("{file} cannot be loaded"), cure)
}

/// Only the launcher's node writes logs.
pub fn check_logs() -> Finding {
    let cure = "set XDG_STATE_HOME to a folder of yours, or pass --log-dir";
    match rankwise_launcher::jobs_folder() {
        Ok(folder) if access(&folder, AccessFlags::W_OK).is_ok() => {
            Finding::fine(format!("logs go to {}", folder.display()))
        }
        Ok(folder) => Finding::fault(format!("cannot write logs to {}", folder.display()), cure),
        Err(error) => Finding::fault(format!("{:#}", anyhow::Error::from(error)), cure),
    }
}
