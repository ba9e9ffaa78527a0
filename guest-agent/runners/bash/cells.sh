# shellcheck shell=bash
# Runs cells one after another in this shell. It uses only builtins, since a fork is slow.
#
# Bash cannot be kept from ending at `exit`, or at an error under `set -e` or `set -u`. Then, and
# after an interrupt, it saves what the cells have defined and replaces itself with a new shell.

# Any descriptor that a script opens is passed on to commands, but not Bash's own copies of those
# that it redirects, nor copies of these. They get the same free numbers as ours just had.
exec {__oncevm_in}<&0 {__oncevm_out}>&1 {__oncevm_err}>&2
exec {__oncevm_in}<&- {__oncevm_out}>&- {__oncevm_err}>&-
{
    exec 60<&"$__oncevm_in" 61>&"$__oncevm_out" 62>&"$__oncevm_err"
} </dev/null >/dev/null 2>/dev/null
# A trace of this file goes nowhere. A cell gets the real stream.
exec 2>/dev/null

__oncevm_directory=$ONCEVM_CONTEXT
__oncevm_command=("$BASH" "$0")
__oncevm_is_running=
__oncevm_interrupt=
# For each variable that the header has set, the command that puts it back.
__oncevm_undo=()
unset ONCEVM_CONTEXT ONCEVM_RUNNER

# Ends the cell that has run, if any, with this exit code, and prepares the next.
__oncevm_next() {
    local -
    set +aeux
    [[ ! $__oncevm_is_running ]] || __oncevm_end "$1"
    __oncevm_begin
}

# Copies the source without its header to the file that is run.
__oncevm_begin() {
    local __oncevm_text __oncevm_word __oncevm_words=()
    IFS= LC_ALL=C TMOUT=0 builtin read -r -d '' __oncevm_text <"$__oncevm_directory/inputs"
    if [[ ${__oncevm_text:0:1} == $'\1' ]]; then
        {
            IFS=' ' LC_ALL=C TMOUT=0 builtin read -r -a __oncevm_words
            IFS= LC_ALL=C TMOUT=0 builtin read -r -d '' __oncevm_text
        } <"$__oncevm_directory/inputs"
    fi
    builtin printf %s "$__oncevm_text" >|"$__oncevm_directory/cell"
    for __oncevm_word in "${__oncevm_words[@]#$'\1'}"; do
        [[ $__oncevm_word != env=* ]] || __oncevm_set_variable "${__oncevm_word#env=}"
    done
    __oncevm_set_traps
    __oncevm_is_running=1
}

# The argument is NAME=VALUE in hex. A name that Bash does not allow is skipped.
__oncevm_set_variable() {
    local __oncevm_pair __oncevm_name __oncevm_old
    __oncevm_decode "$1"
    __oncevm_name=${__oncevm_pair%%=*}
    [[ $__oncevm_name == [a-zA-Z_]* && $__oncevm_name != *[!a-zA-Z0-9_]* ]] || return 0
    declare -p "$__oncevm_name" >|"$__oncevm_directory/variable"
    IFS= TMOUT=0 builtin read -r -d '' __oncevm_old <"$__oncevm_directory/variable"
    __oncevm_old="unset -v $__oncevm_name; ${__oncevm_old/#declare/declare -g}"
    unset -v "$__oncevm_name" || return 0
    __oncevm_undo=("$__oncevm_old" "${__oncevm_undo[@]}")
    declare -gx "$__oncevm_pair"
}

__oncevm_decode() {
    local LC_ALL=C escapes='' at
    for ((at = 0; at < ${#1}; at += 2)); do escapes+="\\x${1:at:2}"; done
    builtin printf -v __oncevm_pair %b "$escapes"
}

__oncevm_undo_header() {
    local __oncevm_old
    for __oncevm_old in "${__oncevm_undo[@]}"; do eval "$__oncevm_old"; done
    __oncevm_undo=()
}

# Reports the cell's exit code, and waits for the next cell.
__oncevm_end() {
    local -
    set +aeux
    __oncevm_is_running=
    __oncevm_set_traps
    __oncevm_undo_header
    if (($1)); then
        builtin printf 'ExitStatus: the last command exited with %d' "$1" \
            >|"$__oncevm_directory/error"
    fi
    # With no result in it, the agent always leaves the next source in its file.
    builtin printf '%d\n' "$1" >"$__oncevm_directory/notes"
    local __oncevm_byte
    until TMOUT=0 builtin read -r -N 1 __oncevm_byte <"$__oncevm_directory/next"; do
        # Anything but a signal means that the agent is gone.
        (($? > 128)) || builtin exit 1
    done
}

# A cell may have replaced them.
__oncevm_set_traps() {
    trap '{ __oncevm_on_interrupt; } 2>/dev/null' INT
    trap '{ __oncevm_start_again "$?"; } 2>/dev/null' EXIT
}

__oncevm_on_interrupt() {
    [[ $__oncevm_is_running ]] || return 0
    # A plain assignment would export it under `set -a`.
    export -n __oncevm_interrupt=130
    __oncevm_set_traps
    # Unlike `exit`, this error first leaves the cell's functions, and so drops their variables.
    : "${__oncevm_never_set?}"
}

__oncevm_start_again() {
    [[ $__oncevm_is_running ]] || return 0
    # In Bash 4, $SHELLOPTS misses the options that `local -` has put back.
    set +aeuvx -- "$1" "-${-//[!aeux]/}h -o ${SHELLOPTS//:/ -o }"
    __oncevm_is_running=
    __oncevm_undo_header
    __oncevm_print_state "$2" >|"$__oncevm_directory/state"
    # The cell may have ended within a redirection.
    ONCEVM_CONTEXT=$__oncevm_directory \
        exec "${__oncevm_command[@]}" "${__oncevm_interrupt:-$1}" <&60 >&61 2>&62
}

# Prints the commands that make a new shell like this one. The argument has the options for `set`.
__oncevm_print_state() {
    local __oncevm_name __oncevm_names
    # These come first, as a function may need `extglob` to be read.
    shopt -p
    eval '__oncevm_names=(' '"${!'{{a..z},{A..Z},_}'@}"' ')'
    for __oncevm_name in "${__oncevm_names[@]}"; do
        case $__oncevm_name in
        BASH_ENV | BASH_XTRACEFD) declare -p "$__oncevm_name" ;;
        _ | __oncevm_* | BASH | BASH_* | BASHOPTS | BASHPID | DIRSTACK | EPOCHREALTIME) ;;
        EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | PIPESTATUS | PPID) ;;
        RANDOM | SHELLOPTS | SRANDOM | UID) ;;
        *) declare -p "$__oncevm_name" ;;
        esac
    done
    declare -f
    alias -p
    builtin printf 'set %s\n' "$1"
}

__oncevm_set_traps
# One command, which Bash has read before a cell can change how it reads.
{
    if (($#)); then
        # shellcheck source=/dev/null
        builtin source "$__oncevm_directory/state" || :
        __oncevm_end "$1"
        shift
    else
        builtin printf . >&4
        builtin read -r _ <&3 || exit 1
        exec 3<&- 4>&-
    fi
    while __oncevm_next "$?"; do
        # Outside any function, so that `declare` makes globals.
        # shellcheck source=/dev/null
        builtin source "$__oncevm_directory/cell" 2>&62
    done
}
