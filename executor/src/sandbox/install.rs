//! Adds packages to a running sandbox. The host downloads them if it may, and else the guest does.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use oncevm_image::{Packages, Runtime, TempDir, Unpacked};
use oncevm_protocol::Kind;
use serde::{Deserialize, Serialize};

use super::Sandbox;
use crate::guest::{Session, Upload};
use crate::text::printable;
use crate::{Error, Job, Status, random};

/// Prints the versions of Python and of its C library, and where pip would put data and modules.
const PYTHON_PROBE: &str = "import os, sys, sysconfig
is_shared = sys.prefix != sys.base_prefix or os.getuid() == 0
paths = sysconfig.get_paths() if is_shared else sysconfig.get_paths('posix_user')
print('%d.%d.%d' % sys.version_info[:3], os.confstr('CS_GNU_LIBC_VERSION').split()[1],
      paths['data'], paths['purelib'], sep='\\n')";
const MODULES: &str = "node_modules";
const TAIL_LINES: usize = 20;

/// Whose packages [`Sandbox::install`] adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(description = "Whose packages they are.", inline))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PackageManager {
    /// For the `python3` on the sandbox's `PATH`.
    Pip,
    /// For Node, into `node_modules` of the sandbox's working directory.
    Npm,
}

impl Sandbox {
    /// Adds packages, named as for [`Job::packages`], and says what was installed. The `manager` is
    /// by default that of the sandbox's language. No file of the project changes.
    ///
    /// If the tenant [may have packages](crate::Builder::allow_packages), the host downloads them, and
    /// the sandbox needs no grant. Otherwise the guest's own pip or npm does, through its egress.
    pub fn install(
        &self,
        manager: Option<PackageManager>,
        packages: impl IntoIterator<Item: Into<String>>,
    ) -> Result<String, Error> {
        let _active = self.activity.begin()?;
        let names = Vec::from_iter(packages.into_iter().map(|name| name.into().trim().to_owned()));
        if names.is_empty() || names.iter().any(|name| name.is_empty() || name.starts_with('-')) {
            return Err(Error::invalid("packages", "give the names of one or more packages"));
        }
        let own = Packages::file_names(self.recipe());
        let manager = manager
            .or(own.contains(&"requirements.txt").then_some(PackageManager::Pip))
            .or(own.contains(&"package.json").then_some(PackageManager::Npm))
            .ok_or_else(|| {
                Error::invalid("manager", "give pip or npm; others need an egress grant")
            })?;
        let by_host = self.shared().admission.tenants.may_have_packages(self.tenant());
        let command: &[&str] = match manager {
            PackageManager::Pip if by_host => return self.add_wheels(&names),
            PackageManager::Npm if by_host => return self.add_modules(&names),
            _ if self.grants().is_empty() => {
                let problem = "packages are off, and the sandbox has no egress grant to download \
                               them; allow_packages turns them on";
                return Err(Error::invalid("packages", problem));
            }
            PackageManager::Pip => &["python3", "-m", "pip", "install"],
            PackageManager::Npm => &["npm", "install", "--no-save", "--no-audit", "--no-fund"],
        };
        self.output_of(Job::exec(command.iter().copied()).args(names))
    }

    /// Returns the last lines of a program that must succeed.
    fn output_of(&self, job: Job) -> Result<String, Error> {
        let (program, limit) = (job.args[0].clone(), self.ceilings().time_ms);
        let run = self.run(job.wall_time(Duration::from_millis(limit)))?;
        let tail = |text: &str| {
            let lines = Vec::from_iter(text.trim().lines());
            let last = &lines[lines.len().saturating_sub(TAIL_LINES)..];
            Vec::from_iter(last.iter().map(|line| printable(line))).join("\n")
        };
        if run.status == Status::Ok {
            return Ok(tail(&run.stdout));
        }
        let problem = format!("{program} ended with {}: {}", run.status, tail(&run.stderr));
        Err(Error::invalid("packages", problem))
    }

    /// Copies the packages' files to their `place` in the guest, all or none. If that is a new
    /// directory, they are written there directly, which is much less work for the guest.
    fn copy_in(
        &self,
        runtime: Runtime,
        names: &[String],
        place: impl Fn(&Path) -> PathBuf,
        is_new: bool,
    ) -> Result<(Unpacked, TempDir), Error> {
        let (provider, image) = (&self.shared().provider, &self.settings.base.image);
        let work = self.shared().context.store.temp_dir()?;
        let unpacked =
            provider.unpack_packages(self.tenant(), image, runtime, names, work.path())?;
        let mut writer = if is_new { self.session.writer() } else { self.session.staged_writer() };
        let written = unpacked.paths.iter().try_for_each(|path| {
            let (source, path) = (unpacked.root.join(path), place(path));
            match source.symlink_metadata().is_ok_and(|it| it.is_dir()) {
                // One that exists keeps its mode, and need not be the user's.
                true => writer.entry(&path, Kind::Directory, None, "".as_ref()),
                false => writer.upload(&path, &Upload::Host(source)),
            }
        });
        let committed = written.and_then(|()| writer.commit());
        if committed.is_err() && is_new {
            self.remove_if_there(&place("".as_ref()))?;
        }
        committed.map(|()| (unpacked, work))
    }

    fn add_wheels(&self, names: &[String]) -> Result<String, Error> {
        let answer = self.output_of(Job::exec(["python3", "-c", PYTHON_PROBE]))?;
        let mut lines = answer.lines().rev();
        let [modules, base, glibc, python] = [(); 4].map(|()| lines.next().unwrap_or_default());
        // For root, Debian has the modules in dist-packages.
        let place = |path: &Path| match path.iter().nth(2).is_some_and(|it| it == "site-packages") {
            true => Path::new(modules).iter().chain(path.iter().skip(3)).collect(),
            false => Path::new(base).join(path),
        };
        let (unpacked, _work) =
            self.copy_in(Runtime::Python(python, glibc), names, place, false)?;

        // Such as lib/python3.13/site-packages/six-1.17.0.dist-info
        let own = unpacked.paths.iter().filter(|path| path.iter().count() == 4);
        let own = Vec::from_iter(own.filter_map(|path| Some((release_of(path)?, path.parent()?))));
        let Some((_, library)) = own.first() else { return Ok("Nothing was installed".into()) };
        for old in self.list(modules)? {
            let Some((name, version)) = release_of(&old.path) else { continue };
            if own.iter().any(|((other, newer), _)| *other == name && *newer != version) {
                self.remove_release(&old.path, |file| unpacked.has(&library.join(file)))?;
            }
        }
        let releases = own.iter().map(|((name, version), _)| format!("{name}=={version}"));
        Ok(installed(releases))
    }

    /// Removes a replaced release's `.dist-info`, and the files that it lists and the new one lacks.
    fn remove_release(&self, info: &Path, is_kept: impl Fn(&Path) -> bool) -> Result<(), Error> {
        let record = self.read_lines(info.join("RECORD"), 1, usize::MAX)?.text;
        for file in record.lines().filter_map(|line| line.split(',').next()).map(Path::new) {
            let is_inside = file.components().all(|part| matches!(part, Component::Normal(_)));
            if is_inside && file.extension().is_some() && !is_kept(file) {
                self.remove_if_there(&info.with_file_name(file))?;
            }
        }
        self.remove_if_there(info)
    }

    /// Each call's packages get a tree of their own, so that none changes another's dependencies.
    /// Only those that were asked for are linked into `node_modules`.
    fn add_modules(&self, names: &[String]) -> Result<String, Error> {
        let version = self.output_of(Job::exec(["node", "--version"]))?;
        let modules = Session::locate(self.cwd().unwrap_or_default().as_ref())?.join(MODULES);
        let tree = Path::new(".oncevm").join(random::new_id()?);
        let node = Runtime::Node(version.trim_start_matches('v'));
        let place = |path: &Path| modules.iter().chain(&tree).chain(path).collect();
        let (unpacked, _work) = self.copy_in(node, names, place, true)?;

        let (mut links, mut releases) = (Vec::new(), Vec::new());
        for spec in names {
            let end = spec.match_indices('@').map(|(at, _)| at).find(|at| *at > 0);
            let name = &spec[..end.unwrap_or(spec.len())];
            let manifest = unpacked.read(&Path::new(MODULES).join(name).join("package.json"));
            let manifest: serde_json::Value = serde_json::from_str(&manifest).unwrap_or_default();
            releases.push(format!("{name}@{:.50}", manifest["version"].as_str().unwrap_or("?")));
            let is_its_program = |path: &&PathBuf| {
                let target = || unpacked.root.join(path).read_link();
                path.parent() == Some(&Path::new(MODULES).join(".bin"))
                    && target().is_ok_and(|it| it.starts_with(Path::new("..").join(name)))
            };
            let programs = unpacked.paths.iter().filter(is_its_program);
            links.extend(programs.filter_map(|path| path.strip_prefix(MODULES).ok()));
            links.push(Path::new(name));
        }
        links.iter().try_for_each(|link| self.remove_if_there(&modules.join(link)))?;
        let mut writer = self.session.staged_writer();
        for link in links {
            let up = PathBuf::from_iter(link.iter().skip(1).map(|_| ".."));
            let target = up.join(&tree).join(MODULES).join(link);
            writer.entry(&modules.join(link), Kind::Symlink, None, &target)?;
        }
        writer.commit().map(|()| installed(releases.into_iter()))
    }

    fn remove_if_there(&self, path: &Path) -> Result<(), Error> {
        match self.remove(path) {
            Err(Error::Guest { kind: ErrorKind::NotFound, .. }) => Ok(()),
            outcome => outcome,
        }
    }
}

/// The normalized name and the version in a `.dist-info` directory's name.
fn release_of(path: &Path) -> Option<(String, &str)> {
    let (name, version) =
        path.file_name()?.to_str()?.strip_suffix(".dist-info")?.rsplit_once('-')?;
    Some((name.to_lowercase().replace(['_', '.'], "-"), version))
}

fn installed(releases: impl Iterator<Item = String>) -> String {
    format!("Installed {}", Vec::from_iter(releases.map(|it| printable(&it))).join(", "))
}
