//! A folder's safetensors files, mapped into memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use memmap2::{Mmap, UncheckedAdvice};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::error::{ModelError, Result};
use super::settings::Settings;
use crate::DType;
use crate::backend::WeightView;

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// Every tensor of a model, by name. Only the headers are read until a tensor's values are.
pub(super) struct Checkpoint {
    /// The single file, or the index.
    path: PathBuf,
    files: Vec<MappedFile>,
    /// Each tensor's place in `files`, and its description.
    tensors: HashMap<String, (usize, TensorInfo)>,
}

struct MappedFile {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let (path, parts) = list_files(folder)?;
        let mut checkpoint = Self { path, files: Vec::new(), tensors: HashMap::new() };
        parts.into_iter().try_for_each(|part| checkpoint.add_file(part))?;
        Ok(checkpoint)
    }

    /// One file on its own.
    pub fn open_file(path: PathBuf) -> Result<Self> {
        let mut checkpoint = Self { path: path.clone(), files: Vec::new(), tensors: HashMap::new() };
        checkpoint.add_file(path).map(|()| checkpoint)
    }

    fn add_file(&mut self, path: PathBuf) -> Result<()> {
        // SAFETY: the mapping is read-only, and model files are not written while a model loads from them: the hub's
        // cache puts a file in place whole, by renaming it.
        let bytes = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let bytes = bytes.map_err(|cause| ModelError::io(&path, cause))?;
        let (header_len, header) =
            SafeTensors::read_metadata(&bytes).map_err(|cause| ModelError::invalid(&path, damage(&bytes, &cause)))?;
        let file = self.files.len();
        self.tensors.extend(header.tensors().into_iter().map(|(name, info)| (name, (file, info.clone()))));
        self.files.push(MappedFile { path, bytes, data_start: size_of::<u64>() + header_len });
        Ok(())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.tensors.keys().cloned().collect()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, info)| &*info.shape)
    }

    /// The bytes of each file.
    pub fn files(&self) -> impl Iterator<Item = &[u8]> {
        self.files.iter().map(|file| &*file.bytes)
    }

    /// A tensor, which must have this shape, as a matrix.
    pub fn view(&self, name: &str, shape: &[usize]) -> Result<WeightView<'_>> {
        let (file, info) = self.tensors.get(name).ok_or_else(|| {
            let problem = format!("has no tensor {name}; check that config.json belongs to these weights");
            ModelError::invalid(&self.path, problem)
        })?;
        let file = &self.files[*file];
        let dtype = match info.dtype {
            Dtype::BF16 => DType::Bf16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => {
                let problem = format!("{name} is stored as {other}; use the model's bf16, f16 or f32 release");
                return Err(ModelError::invalid(&file.path, problem));
            }
        };
        if info.shape != shape {
            let problem = format!(
                "{name} has the shape {:?}, not {shape:?}; check that config.json belongs to these weights",
                info.shape
            );
            return Err(ModelError::invalid(&file.path, problem));
        }
        let (start, end) = info.data_offsets;
        let [rows, columns] = as_matrix(shape);
        Ok(WeightView::new(&file.bytes[file.data_start..][start..end], dtype, [rows, columns], columns))
    }

    /// Takes the pages of `view` out of this process's resident set, if it lies in one of the files.
    pub fn release(&self, view: &WeightView<'_>) {
        let (start, end) = (view.row(0).as_ptr(), view.row(view.rows() - 1).as_ptr_range().end);
        if let Some(file) = self.files.iter().find(|file| file.bytes.as_ptr_range().contains(&start)) {
            let (offset, len) = (start.addr() - file.bytes.as_ptr().addr(), end.addr() - start.addr());
            // SAFETY: the mapping is of a file and read-only, so a later read finds the same bytes. If the kernel
            // refuses, the pages only stay until the file is unmapped.
            let _ = unsafe { file.bytes.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) };
        }
    }
}

/// A vector is one row, and any other tensor has a row for each index of its first dimension.
pub(super) fn as_matrix(shape: &[usize]) -> [usize; 2] {
    if let [len] = *shape { [1, len] } else { [shape[0], shape[1..].iter().product()] }
}

/// The file that stands for the checkpoint, and those that hold its tensors. A single file wins over an index.
pub(super) fn list_files(folder: &Path) -> Result<(PathBuf, Vec<PathBuf>)> {
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    if single.exists() {
        return Ok((single.clone(), vec![single]));
    }
    let Some(json) = Settings::read_optional(&index)? else {
        let problem = format!("holds neither {SINGLE} nor {INDEX}; download the model's weights as safetensors");
        return Err(ModelError::invalid(folder, problem));
    };
    let places: BTreeMap<String, PathBuf> = json.require("weight_map", Settings::get)?;
    let names: BTreeSet<PathBuf> = places.into_values().collect();
    let inside = |name: &Path| name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match names.iter().find(|name| !inside(name)) {
        Some(name) => Err(json.invalid(format!("names {name:?}, which is outside the model's folder"))),
        None => Ok((index, names.iter().map(|name| folder.join(name)).collect())),
    }
}

/// Says what is wrong with a file whose header was refused.
fn damage(bytes: &[u8], cause: &SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};

    if bytes.starts_with(b"version https://git-lfs") {
        "is a Git LFS pointer, not the weights; run `git lfs pull` in its folder".into()
    } else if matches!(cause, HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer) {
        format!("is truncated or damaged: its {} bytes do not match its header; download it again", bytes.len())
    } else {
        format!("is not a valid safetensors file ({cause}); download it again")
    }
}
