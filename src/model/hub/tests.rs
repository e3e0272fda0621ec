//! The hub client against a mock hub, each test with a cache of its own.

use std::fs::{self, File};
use std::thread;

use serde_json::json;
use tempfile::TempDir;

use super::mock::{COMMIT, MockHub, etag};
use super::*;

const MODEL: &str = "owner/tiny";
const SHARDS: [&str; 2] = ["model-1.safetensors", "model-2.safetensors"];
const NEEDED: [&str; 6] = [CONFIG, TOKENIZER, "generation_config.json", INDEX, SHARDS[0], SHARDS[1]];

struct Setup {
    hub: MockHub,
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        let unwanted = ["consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx", "model.bin"];
        let files = NEEDED.into_iter().chain(unwanted).map(|name| (name.into(), name.repeat(1000).into()));
        let setup = Self { hub: MockHub::start(files.collect()), home: TempDir::new().unwrap() };
        setup.set_index(SHARDS[1]);
        setup
    }

    fn set_index(&self, last_shard: &str) {
        let index = json!({"weight_map": {"a": SHARDS[0], "b": SHARDS[0], "c": last_shard}});
        self.hub.state().files.insert(INDEX.into(), index.to_string().into());
    }

    fn settings(&self, more: &[(&str, &str)]) -> Settings {
        let ours = [("HF_ENDPOINT", &*self.hub.endpoint), ("HF_HOME", self.home.path().to_str().unwrap())];
        settings(&[more, &ours, &[("HF_HUB_DISABLE_PROGRESS_BARS", "1")]].concat())
    }

    fn get(&self, model: &str, more: &[(&str, &str)]) -> Result<PathBuf, HubError> {
        resolve_with(&self.settings(more), model, Files::All, |_| Ok(()))
    }

    fn error(&self, model: &str, more: &[(&str, &str)]) -> String {
        self.get(model, more).unwrap_err().to_string()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    fn sent(&self) -> Vec<String> {
        self.hub.state().sent.iter().map(|(name, _)| name.clone()).collect()
    }

    fn assert_whole(&self, folder: &Path) {
        for name in NEEDED {
            assert!(fs::read(folder.join(name)).unwrap() == self.hub.state().files[name], "{name} differs");
        }
    }
}

fn settings(variables: &[(&str, &str)]) -> Settings {
    Settings::new(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
}

#[test]
fn fetches_only_what_is_needed_into_the_standard_layout() {
    let setup = Setup::new();
    let folder = setup.get(MODEL, &[]).unwrap();
    assert_eq!(setup.sent(), NEEDED);
    setup.assert_whole(&folder);
    assert_eq!(folder, setup.cached("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), COMMIT);
    let blob = Path::new("../../blobs").join(etag(&setup.hub.state().files[SHARDS[0]]));
    assert_eq!(fs::read_link(folder.join(SHARDS[0])).unwrap(), blob);
}

#[test]
fn a_cached_model_needs_no_network() {
    let setup = Setup::new();
    for model in [MODEL, "owner/tiny@refs/pr/1", &format!("{MODEL}@{COMMIT}")] {
        let folder = setup.get(model, &[]).unwrap();
        let requests = setup.hub.state().requests;
        assert_eq!(setup.get(model, &[]).unwrap(), folder);
        assert_eq!(setup.get(model, &[("HF_HUB_OFFLINE", "1")]).unwrap(), folder);
        assert_eq!(setup.hub.state().requests, requests);
    }
    assert_eq!(setup.sent(), NEEDED);
}

#[test]
fn a_snapshot_with_gaps_is_completed() {
    let setup = Setup::new();
    let folder = setup.get(MODEL, &[]).unwrap();
    for name in ["generation_config.json", SHARDS[1]] {
        fs::remove_file(folder.join(name).canonicalize().unwrap()).unwrap();
        setup.assert_whole(&setup.get(MODEL, &[]).unwrap());
    }
    assert_eq!(setup.sent()[NEEDED.len()..], ["generation_config.json", SHARDS[1]]);

    fs::remove_dir_all(setup.cached(".no_exist")).unwrap();
    let no_hub = format!("{}/nothing", setup.hub.endpoint);
    assert_eq!(setup.get(MODEL, &[("HF_ENDPOINT", &no_hub)]).unwrap(), folder);
}

#[test]
fn random_weights_and_refused_models_cost_only_the_config() {
    let setup = Setup::new();
    let refused = resolve_with(&setup.settings(&[]), MODEL, Files::All, |folder| {
        assert!(folder.join(CONFIG).exists());
        Err(anyhow::anyhow!("unsupported"))
    });
    assert_eq!(refused.unwrap_err().to_string(), "unsupported");
    resolve_with::<HubError>(&setup.settings(&[]), MODEL, Files::Config, |_| Ok(())).unwrap();
    assert_eq!(setup.sent(), [CONFIG]);
    setup.assert_whole(&setup.get(MODEL, &[]).unwrap());
}

#[test]
fn many_callers_download_once() {
    let setup = Setup::new();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| setup.assert_whole(&setup.get(MODEL, &[]).unwrap()));
        }
    });
    assert_eq!(setup.sent(), NEEDED);
}

#[test]
fn waits_for_a_blob_that_python_is_downloading() {
    let setup = Setup::new();
    let content = setup.hub.state().files[SHARDS[1]].clone();
    let locks = setup.home.path().join("hub/.locks/models--owner--tiny");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", etag(&content)))).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let caller = scope.spawn(|| setup.get(MODEL, &[]).unwrap());
        while !caller.is_finished() && !setup.cached("snapshots").join(COMMIT).join(SHARDS[0]).exists() {
            thread::sleep(std::time::Duration::from_millis(5));
        }
        thread::sleep(std::time::Duration::from_millis(100));
        fs::write(setup.cached("blobs").join(etag(&content)), &content).unwrap();
        lock.unlock().unwrap();
        setup.assert_whole(&caller.join().unwrap());
    });
    assert_eq!(setup.sent(), NEEDED[..5]);
}

fn interrupt_then_finish(ignores_ranges: bool) -> usize {
    let setup = Setup::new();
    setup.hub.state().budget = Some(5000);
    assert!(matches!(setup.get(MODEL, &[]), Err(HubError::Network { .. })));
    assert!(!setup.cached("snapshots").join(COMMIT).join(SHARDS[0]).exists());
    assert!(matches!(setup.get(MODEL, &[("HF_HUB_OFFLINE", "1")]), Err(HubError::Offline { .. })));

    setup.hub.state().budget = None;
    setup.hub.state().ignores_ranges = ignores_ranges;
    setup.assert_whole(&setup.get(MODEL, &[]).unwrap());
    setup.hub.state().sent.iter().rfind(|(name, _)| name == SHARDS[0]).unwrap().1
}

#[test]
fn an_interrupted_download_is_incomplete_and_resumes() {
    assert_eq!(interrupt_then_finish(false), 5000);
}

#[test]
fn a_server_without_ranges_restarts_the_file() {
    assert_eq!(interrupt_then_finish(true), 0);
}

#[test]
fn damaged_weights_are_not_kept() {
    let setup = Setup::new();
    setup.hub.state().damages = true;
    assert!(setup.error(MODEL, &[]).contains("model-1.safetensors arrived damaged"));
    setup.hub.state().damages = false;
    setup.assert_whole(&setup.get(MODEL, &[]).unwrap());
}

#[test]
fn the_token_opens_a_gated_model_and_goes_nowhere_else() {
    let setup = Setup::new();
    setup.hub.state().gate = Some("hf_right".into());
    let error = setup.get(MODEL, &[("HF_TOKEN", "hf_wrong")]).unwrap_err();
    assert!(error.to_string().contains("is gated") && !format!("{error} {error:?}").contains("hf_wrong"));
    fs::write(setup.home.path().join("token"), "hf_right\n").unwrap();
    setup.assert_whole(&setup.get(MODEL, &[]).unwrap());
    assert!(!setup.hub.state().storage_saw_token);
}

#[test]
fn an_index_cannot_name_files_outside_the_folder() {
    for name in ["../../out.safetensors", "/out.safetensors", "a/../../out.safetensors", "model.bin"] {
        let setup = Setup::new();
        setup.set_index(name);
        setup.hub.state().files.insert(name.into(), vec![1]);
        assert!(matches!(setup.get(MODEL, &[]), Err(HubError::BadFile(_) | HubError::NoSafetensors(_))), "{name}");
        assert!(!setup.sent().contains(&name.to_owned()));
    }
}

#[test]
fn folders_and_mistyped_paths_never_reach_the_hub() {
    let setup = Setup::new();
    let home = setup.home.path().to_str().unwrap();
    assert_eq!(setup.get(home, &[]).unwrap(), setup.home.path());
    for path in [&format!("{home}/typo"), "./typo", "~/typo", "models/llama/typo", "typo/", "", "owner/tiny@../x"] {
        assert!(setup.error(path, &[]).starts_with("there is no folder"), "{path}");
    }
    fs::write(setup.home.path().join(CONFIG), "{}").unwrap();
    assert!(setup.error(&format!("{home}/{CONFIG}"), &[]).contains("is a file"));
    assert!(setup.error(MODEL, &[("HF_HUB_OFFLINE", "TRUE")]).contains("HF_HUB_OFFLINE is set"));
    assert_eq!(setup.hub.state().requests, 0);
}

#[test]
fn what_the_hub_lacks_is_named() {
    let setup = Setup::new();
    assert!(setup.error("owner/typo", &[]).contains("neither a folder nor a model on the hub"));
    assert!(setup.error("owner/tiny@typo", &[]).contains("no revision \"typo\""));
    setup.hub.state().files.remove(TOKENIZER);
    assert!(setup.error(MODEL, &[]).contains("has no tokenizer.json"));
    setup.hub.state().files.remove(INDEX);
    assert!(setup.error(MODEL, &[]).contains("has no safetensors"));
    assert_eq!(setup.sent(), [CONFIG]);
}

#[test]
fn variables_take_precedence_as_in_python() {
    let variables = [("HF_HUB_CACHE", "~/c"), ("HF_HOME", "/hf"), ("XDG_CACHE_HOME", "/x"), ("HOME", "/u")];
    let expected = ["/u/c", "/hf/hub", "/x/huggingface/hub", "/u/.cache/huggingface/hub"];
    for (first, expected) in expected.into_iter().enumerate() {
        let variables = [&variables[first..], &[("HF_TOKEN", "unused")]].concat();
        assert_eq!(settings(&variables).cache.unwrap(), Path::new(expected));
    }
    let setup = Setup::new();
    let path = setup.home.path().join("other");
    fs::write(&path, "from the file\r\n").unwrap();
    let file = ("HF_TOKEN_PATH", path.to_str().unwrap());
    assert_eq!(setup.settings(&[file, ("HF_TOKEN", "")]).token.unwrap(), "from the file");
    assert_eq!(setup.settings(&[file, ("HF_TOKEN", "direct")]).token.unwrap(), "direct");
}

#[test]
fn an_adapter_is_fetched_once_and_alone() {
    let setup = Setup::new();
    let get = || resolve_with::<HubError>(&setup.settings(&[]), MODEL, Files::Adapter, |_| Ok(()));
    assert!(get().unwrap_err().to_string().contains("has no adapter_config.json"));
    setup.hub.state().files.extend([OPTIONS_FILE, TENSORS_FILE].map(|name| (name.into(), name.into())));
    let folder = get().unwrap();
    let requests = setup.hub.state().requests;
    assert_eq!((get().unwrap(), setup.hub.state().requests), (folder, requests));
    assert_eq!(setup.sent(), [OPTIONS_FILE, TENSORS_FILE]);
}

#[test]
fn an_image_processor_comes_with_the_config() {
    let setup = Setup::new();
    let files = [(CONFIG, r#"{"model_type": "idefics3"}"#), (PROCESSOR_FILES[1], "{}")];
    setup.hub.state().files.extend(files.map(|(name, text)| (name.into(), text.into())));
    let get = || resolve_with::<HubError>(&setup.settings(&[]), MODEL, Files::Config, |_| Ok(())).unwrap();
    let processor = get().join(PROCESSOR_FILES[1]);
    assert_eq!(setup.sent(), files.map(|(name, _)| name));
    // As in a snapshot that another program filled.
    fs::remove_file(&processor).unwrap();
    get();
    assert!(processor.exists());
}
