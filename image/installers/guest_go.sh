#!/bin/sh
# guest_go.sh DIR GO-VERSION PATTERN...
# Compiles the packages of the module cache in DIR, and lists them there for the compiler.
set -euf
directory=$1
export GOMODCACHE="$directory/mod" GOFLAGS=-mod=mod GOPROXY=off GOSUMDB=off
cd "$directory/module"
go mod edit -go="$2"
shift 2

go list -e -f '{{if and (ne .Name "main") .GoFiles}}{{.ImportPath}}{{end}}' -- "$@" >/tmp/all
grep -Ev '/internal(/|$)' /tmp/all >/tmp/public || true
# A package that does not compile, for example without cgo, is skipped: a program may not need it.
entry='{{if and .Export (not .Standard)}}{{.ImportPath}} {{.Export}}{{end}}'
xargs -r go list -e -export -deps -f "$entry" -- </tmp/public >/tmp/compiled

for pattern; do
    path=${pattern%/...}
    if ! awk -v path="$path" 'index($1 "/", path "/") == 1 { n++ } END { exit !n }' /tmp/compiled; then
        # A go.mod may require a module for its programs alone.
        grep -qF "$path" /tmp/public || continue
        go build -- "$pattern" || true
        echo "no package of $path can be compiled" >&2
        exit 1
    fi
done

mkdir "$directory/compiled"
count=0
sort -u /tmp/compiled | while read -r path archive; do
    count=$((count + 1))
    mv "$archive" "$directory/compiled/$count.a"
    echo "packagefile $path=$directory/compiled/$count.a"
done >"$directory/importcfg"
