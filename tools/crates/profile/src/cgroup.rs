// SPDX-License-Identifier: MIT OR Apache-2.0

//! Tells from the path of a cgroup which systemd unit or container it stands for.

use bstr::ByteSlice;

/// How many digits of a container's ID are shown, as by `docker ps`.
const SHORT_ID: usize = 12;

/// What a cgroup's path says about its processes.
///
/// # Examples
///
/// ```
/// use oxprof_profile::CgroupName;
///
/// let name = CgroupName::of(br"/system.slice/my\x2ddb.service/workers");
/// assert_eq!(name.to_string(), "my-db.service");
/// let path = format!("/system.slice/docker-{}.scope", "4f".repeat(32));
/// assert_eq!(CgroupName::of(path.as_bytes()).to_string(), "docker:4f4f4f4f4f4f");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupName {
    /// The innermost systemd service or scope.
    pub unit: Option<String>,
    /// The runtime and the ID or name of the innermost container.
    pub container: Option<(String, String)>,
    path: String,
}

impl CgroupName {
    /// Reads a path from the root of the hierarchy.
    pub fn of(path: &[u8]) -> Self {
        let mut name = Self {
            path: path.to_str_lossy().into(),
            ..Self::default()
        };
        let mut outer = "";
        for part in name.path.split('/') {
            if let Some((runtime, id)) = container(outer, part) {
                (name.container, name.unit) = (Some((runtime.into(), unescape(id))), None);
            } else if part.ends_with(".service") || part.ends_with(".scope") {
                name.unit = Some(unescape(part));
            }
            outer = if part.starts_with("kubepods") {
                "k8s"
            } else if outer == "k8s" {
                outer
            } else {
                part
            };
        }
        name
    }
}

/// The runtime and the ID of the container whose cgroup is `part`, inside the cgroup `outer`.
fn container<'a>(outer: &'a str, part: &'a str) -> Option<(&'a str, &'a str)> {
    let stem = part.strip_suffix(".scope").unwrap_or(part);
    if let Some(name) = stem.strip_prefix("lxc.payload.") {
        return Some(("lxc", name));
    }
    if let Some(name) = stem.strip_prefix("machine-").filter(|_| stem != part) {
        return Some(("machine", name));
    }
    let (runtime, id) = stem.rsplit_once('-').unwrap_or((outer, stem));
    let is_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let runtime = match runtime {
        // These watch a container from outside it.
        "libpod-conmon" | "crio-conmon" => return None,
        "libpod" | "libpod_parent" => "podman",
        "cri-containerd" => "containerd",
        "" => "container",
        other => other,
    };
    is_id.then(|| (runtime, &id[..SHORT_ID]))
}

/// Undoes systemd's escapes, such as `\x2d` for a hyphen.
fn unescape(text: &str) -> String {
    let bytes = <Vec<u8> as bstr::ByteVec>::unescape_bytes(text);
    bytes.to_str_lossy().into()
}

/// The shortest name that people know the cgroup by: its container, its unit, or else its path.
impl std::fmt::Display for CgroupName {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.container, &self.unit) {
            (Some((runtime, id)), Some(unit)) => write!(out, "{runtime}:{id}/{unit}"),
            (Some((runtime, id)), None) => write!(out, "{runtime}:{id}"),
            (None, Some(unit)) => out.write_str(unit),
            (None, None) => out.write_str(&self.path),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_layout_gives_a_short_name() {
        let id = "0123456789abcdef".repeat(4);
        for (path, shown) in [
            ("/", "/"),
            ("/batch/nightly", "/batch/nightly"),
            (
                "/user.slice/user-1000.slice/session-3.scope",
                "session-3.scope",
            ),
            (
                "/user.slice/user@1000.service/app.slice/a.service",
                "a.service",
            ),
            ("/docker/ID", "docker:0123456789ab"),
            (
                "/machine.slice/libpod-ID.scope/container",
                "podman:0123456789ab",
            ),
            (
                "/machine.slice/libpod-conmon-ID.scope",
                "libpod-conmon-ID.scope",
            ),
            ("/kubepods/burstable/pod1-2/ID", "k8s:0123456789ab"),
            (
                "/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-ID.scope",
                "containerd:0123456789ab",
            ),
            (
                "/lxc.payload.web/system.slice/ssh.service",
                "lxc:web/ssh.service",
            ),
            (
                r"/machine.slice/machine-qemu\x2d1\x2dwin.scope",
                "machine:qemu-1-win",
            ),
        ] {
            let name = CgroupName::of(path.replace("ID", &id).as_bytes());
            assert_eq!(name.to_string(), shown.replace("ID", &id));
        }
    }
}
