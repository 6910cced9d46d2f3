# SPDX-License-Identifier: MIT OR Apache-2.0
# shellcheck shell=bash
#
# What the scripts of the set-up, the tests and the packaging share: the paths of the checkout and
# the cache, messages, the lock on build/, and a way to fill the cache that survives interruption.

SETUP=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
CHECKOUT=$(realpath "$SETUP/../../..")
CACHE=$(realpath -m "${XDG_CACHE_HOME:-$HOME/.cache}/oxprof")
export SETUP CHECKOUT CACHE

say() { printf 'oxprof: %s\n' "$*" >&2; }

die() {
	say "$@"
	exit 1
}

# locked COMMAND...: runs COMMAND while holding the lock on build/, so that two scripts that were
# started at once do not build into the same files. COMMAND must not take the lock again.
locked() {
	mkdir -p "$CHECKOUT/build"
	{ flock 7 && "$@" 7>&-; } 7>"$CHECKOUT/build/lock"
}

# make_here ARGUMENT...: runs the checkout's Makefile, without the options of a make that called us.
make_here() { MAKEFLAGS='' make -s --no-print-directory -C "$CHECKOUT" "$@"; }

# Prints a short hash of standard input. A folder in the cache is named by the hash of its inputs.
key() { sha256sum | cut -c1-12; }

# Prints the words of the given files, one a line, without their comments.
words() { sed 's/#.*//' "$@" | xargs -r -n1; }

# Prints the series of Linux that the driver supports, one a line and the newest first.
supported_series() { words "$CHECKOUT/tools/packaging/kernel-series"; }

# series_of RELEASE: prints the series of a release of Linux, or ends the script if that is not supported.
series_of() {
	supported_series | grep -xF "$(grep -oE '^[0-9]+\.[0-9]+' <<<"$1")" ||
		die "this is Linux $1, and the driver needs $(supported_series | xargs | sed 's/ / or /g'); use such a kernel"
}

# step DIR MESSAGE COMMAND...: runs COMMAND to fill DIR, unless an earlier run finished that.
# COMMAND must cope with what an interrupted run left behind.
step() {
	local dir=$1 message=$2 status
	shift 2
	[ ! -e "$dir/.done" ] || return 0
	mkdir -p "$dir" || die "cannot create $dir; point XDG_CACHE_HOME at a writable folder"
	(
		flock 9
		[ ! -e "$dir/.done" ] || exit 0
		say "$message (once; log: $dir.log)"
		# This is not `if ( ... )`, because a condition switches `set -e` off inside COMMAND.
		set +e
		(set -e && "$@") >"$dir.log" 2>&1 </dev/null 9>&-
		status=$?
		if [ $status -ne 0 ]; then
			tail -n 25 "$dir.log" >&2
			die "that step failed; mend the cause above and run the same command to resume"
		fi
		touch "$dir/.done"
	) 9>"$dir.lock"
}

# need_space GB: ends the script unless the cache has that much room.
need_space() {
	local free
	free=$(df --output=avail -BG "$CACHE" | tr -dc 0-9)
	[ "$free" -ge "$1" ] ||
		die "$CACHE has $free GB free and needs $1; make room, or set XDG_CACHE_HOME"
}

# Prints the URL and the release that the host's apt takes Debian from, with a space between them.
debian_mirror() {
	if [ -n "${DEBIAN_MIRROR-}" ]; then
		echo "$DEBIAN_MIRROR stable"
		return
	fi
	# shellcheck disable=SC2016 # apt expands these.
	apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' |
		awk '$2 ~ /^(bookworm|trixie|forky|sid|stable|oldstable|testing|unstable)$/ &&
		     $3 == "main" && !found++ { print $1, $2 } END { exit !found }' ||
		die "apt lists no Debian mirror; set DEBIAN_MIRROR to the URL of one"
}

# private_apt TYPE[/RELEASE] ARGUMENT...: runs apt-get in the current folder with a list of its
# own, which has one source of TYPE deb or deb-src. This needs no root, and leaves apt's state alone.
private_apt() {
	local mirror release
	read -r mirror release < <(debian_mirror)
	[[ $1 != */* ]] || release=${1#*/}
	mkdir -p lists/partial archives/partial
	echo "${1%/*} [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >sources.list
	apt-get -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null \
		-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o Acquire::Retries=3 "${@:2}"
}

# install_debian DIR MMDEBSTRAP-OPTION...: makes DIR a tree of Debian 13 that can draw on the backports.
install_debian() {
	local mirror options mmdebstrap=(mmdebstrap --mode=unshare)
	mirror=$(debian_mirror)
	# The host's apt knows whether its mirror is a snapshot, whose indexes expire.
	options="$(apt-config dump Acquire::Check-Valid-Until) Acquire::Retries \"3\";"
	# For root too, mmdebstrap gets a mount namespace of its own, so that the host sees no mounts.
	[ "$(id -u)" != 0 ] || mmdebstrap=(unshare --mount mmdebstrap --mode=root)
	find "$1" -mindepth 1 -delete
	# The tree is passed through tar, so that the caller owns every file and can delete the cache.
	"${mmdebstrap[@]}" --skip=check/qemu --aptopt="$options" "${@:2}" trixie - \
		"deb ${mirror% *} trixie main" "deb ${mirror% *} trixie-backports main" |
		tar -x --no-same-owner --exclude=./dev -C "$1"
}
