# frozen_string_literal: true

# The Ruby runner.
#
# The agent starts a real `ruby main.rb` on an empty file, and RUBYOPT requires this one. It stops
# the interpreter when that has compiled main.rb, and the snapshot is taken there. The job's code
# then takes the place of the empty program, so no frame of ours is beneath it.
#
# No library is loaded: Ruby's libraries change core classes, which cannot be hidden from a program.

# The hooks of a wrapped `load` run before all others, so `start` loads this file once more.
if defined?(OncevmRunner)
  at_exit(&OncevmRunner.method(:after_script))
  return
end

# Takes one job, and reports how it ended. The name is gone before the program starts.
module OncevmRunner
  # The recipe moves them from 3 and 4, so that Ruby's own descriptors get their usual numbers.
  JOB_FD = 8
  READY_FD = 9
  # Each further interpreter of a sandbox has a directory of its own.
  JOB = (ENV.delete("ONCEVM_CONTEXT") || "/run/oncevm/job").freeze
  INPUTS = "#{JOB}/inputs".freeze
  CASE_INPUT = "#{JOB}/stdin".freeze
  RESULT = "#{JOB}/result".freeze
  ERROR = "#{JOB}/error".freeze
  NATIVE = "/usr/local/lib/oncevm/native.so"
  MAX_REPORT = 16_000
  MAIN = TOPLEVEL_BINDING.receiver
  CODE = RubyVM::InstructionSequence
  # The releases on which warm and cold runs have been compared. Any other starts cold.
  IS_KNOWN = RUBY_VERSION.start_with?("3.3.", "3.4.", "4.0.")
  RUNNER_DIR = "#{File.dirname(__FILE__)}/".freeze

  # Work that is done before the snapshot, so that no job has to.
  module WarmUp
    LIBRARIES = %w[
      json set time date securerandom digest bigdecimal base64 csv stringio strscan ostruct pp
      prettyprint forwardable fileutils tempfile tmpdir timeout delegate singleton benchmark uri
      random/formatter logger
    ].freeze

    class << self
      def run
        # To find a bundled gem, such as csv, `require` reads the header of every specification.
        Gem::Specification.stubs
        LIBRARIES.each { |name| cache(name) }
        exercise
        # The first call seeds the default generator from the kernel.
        Random.srand
        leave_spare_memory
      end

      # Fills the kernel's caches of names and pages, without loading anything.
      def cache(library)
        files = $LOAD_PATH.flat_map do |directory|
          Dir.glob("#{library}{,_core,/**/*}.{rb,so}", base: directory)
        end
        files.each do |file|
          _, path = $LOAD_PATH.resolve_feature_path(file.sub(/\.\w+\z/, ""))
          File.binread(File.realpath(path)) if path
        end
        Gem::Specification.stubs_for(library).map(&:to_spec).each { |spec| cache_gem(spec) }
      end

      def cache_gem(spec)
        return if spec.default_gem? || !spec.loaded_from.start_with?(*Gem.default_path)

        patterns = spec.full_require_paths.map { |directory| "#{directory}/**/*.{rb,so}" }
        Dir.glob(patterns).each { |path| File.binread(path) }
      end

      # Repeated in a pool, so that the host has mapped these pages when the job comes.
      def exercise
        Encoder.encode(Decoder.decode(+'{"job": ["warm\n", 1.5, 2, null, true]}'))
        Script.compile_file("#{RUNNER_DIR}prelude.rb")
        QuickExit.foreign_code?
        QuickExit.flush_files
      end

      def leave_spare_memory
        blocks = Array.new(64) { "." * 60_000 }
        # malloc gives memory back only when nothing after it is in use.
        @anchor = blocks.pop
        blocks.each(&:clear)
        # Objects that survive three collections are left alone by the minor ones.
        4.times { GC.start }
      end
    end
  end

  # Skips VM teardown, which unmaps the heap page by page, when that is unobservable.
  module QuickExit
    EXIT = Process.method(:exit!)
    FINALIZER_ROUNDS = 8
    # The last in the kernel's first table of descriptors, far from those that a program opens.
    ANNOUNCEMENT_FD = 63
    F_DUPFD_CLOEXEC = 1030

    class << self
      attr_writer :status

      # Finalizers run after exit hooks, error messages and the end of threads. Their order depends
      # on the release, but one that another defines comes after all that existed.
      def install(rounds = FINALIZER_ROUNDS)
        finalizer = proc { rounds.zero? ? attempt : install(rounds - 1) }
        ObjectSpace.define_finalizer(@keeper = Object.new, finalizer)
      end

      # The agent then need not wait for the kernel to end Ruby's timer thread.
      def announce_to(pipe, native)
        @pipe = IO.for_fd(pipe.fcntl(F_DUPFD_CLOEXEC, ANNOUNCEMENT_FD), "wb", autoclose: false)
        @inode = @pipe.stat.ino
        @pid = Process.pid
        @native = native
      end

      def attempt
        return unless @status && !foreign_code? && flush_files

        # The program may have put a file of its own in the pipe's place.
        if @pid == Process.pid && @pipe.stat.ino == @inode
          @pipe.syswrite("#{@status & 0xff} #{@native.peak_kib}\n")
        end
        EXIT.call(@status)
      rescue Exception
        # Normal teardown will hit the same error and report it.
        nil
      end

      # Such code may have C streams to flush, or hooks of its own.
      def foreign_code?
        $LOADED_FEATURES.any? do |path|
          path.end_with?(".so") && (path.end_with?("/fiddle.so") || path.include?("/gems/"))
        end
      end

      # Returns false if closing a stream could do more than this.
      def flush_files
        ObjectSpace.each_object(IO) do |io|
          next if io.closed? || io.equal?(STDIN)
          return false if io.pid || !(io.instance_of?(IO) || io.instance_of?(File))

          io.flush
        end
        true
      end
    end
  end

  class << self
    def start
      @warm = ENV.delete("ONCEVM_RUNNER") == "warm"
      @imports = ENV.delete("ONCEVM_IMPORT")&.split
      @pid = Process.pid
      # A program's peak memory starts from what Ruby needs before it is warmed up.
      @base_kib = @warm && File.read("/proc/self/statm").split[1].to_i * 4
      load_helper("json")
      STDOUT.sync = true
      restore_environment
      start_cold(receive_job) if @warm && !IS_KNOWN
      %w[cells precompile random script].each { |name| load_helper(name) } if @warm
      load(__FILE__, true)
      # Registered first, so it runs after the program's own hooks.
      at_exit { after_hooks($! || @early_error) }
      QuickExit.install if IS_KNOWN
      begin_job(receive_job) unless @warm
      serve_cells if cell?
      @warm ? after_compiling { |program| await_job(program) } : watch_compiling
    end

    # Unlike `require`, this leaves no trace among the loaded features.
    def load_helper(name) = load("#{RUNNER_DIR}#{name}.rb")

    def cell? = @job&.fetch("dialogue", nil) == "Cell"

    def serve_cells
      load_helper("cells") unless @warm
      Cells.serve(self, @native) if @job["in_sandbox"]
      # The run ends with this cell, so exit hooks run and open files are flushed.
      exit(@cell_status = Cells.run_alone(self))
    end

    # The shell of the recipe's command adds PWD, and shuffles the rest.
    def restore_environment
      variables = ENV.to_h.except("PWD", "RUBYOPT")
      @rubyopt = ENV.fetch("RUBYOPT")
      ENV.clear.update(variables.sort.to_h)
    end

    # Ruby passes all that it compiles to `translate`, and runs any code that it gets back. The main
    # program comes after the last `-r`.
    def after_compiling
      is_main = method(:main?)
      CODE.define_singleton_method(:translate) do |code|
        next unless is_main.call(code)

        singleton_class.remove_method(:translate)
        yield code
      end
    end

    # Exit hooks are not told of an error that came before the program started.
    def watch_compiling
      TracePoint.trace(:raise, :script_compiled) do |trace|
        next @early_error = trace.raised_exception if trace.event == :raise
        next unless main?(trace.instruction_sequence)

        trace.disable
        @early_error = nil
        @has_started = true
        forget_file
      end
    end

    def main?(code) = code.label == "<main>" && code.path == $PROGRAM_NAME

    def forget_file
      $LOADED_FEATURES.delete(__FILE__)
    end

    def await_job(empty_program)
      forget_file
      load_native
      # After that change, the next `require` indexes all loaded files again.
      require "rubygems"
      # The old parser leaves an empty file open.
      ObjectSpace.each_object(File) { |file| file.close if file.path == $PROGRAM_NAME }
      Script.open($PROGRAM_NAME)
      begin_job(receive_job { |ready| warm_up(ready) })
      @random::Seeds.install(@native) if @job["in_sandbox"]
      replace_script(@job["source"]) if @job["source"]
      if cell?
        Script.close
        serve_cells
      end
      program = Script.compile || start_cold(@job)
      @has_started = true
      @native.make_main(program, empty_program)
    rescue Exception => e
      raise @early_error = e
    end

    def load_native
      require NATIVE
      $LOADED_FEATURES.delete(NATIVE)
      @native, @random = %i[OncevmNative OncevmRandom].map { Object.send(:remove_const, _1) }
    end

    def warm_up(ready)
      QuickExit.announce_to(ready, @native)
      Precompile.run(@imports) if @imports
      WarmUp.run
    end

    # Makes Ruby run this file, not the one on its command line.
    def replace_script(name)
      Script.close
      Script.open(name)
      @native.set_script_name(name)
    end

    def receive_job
      input = IO.for_fd(JOB_FD, "rb")
      ready = IO.for_fd(READY_FD, "wb")
      yield ready if block_given?
      ready.syswrite((@base_kib || ".").to_s)
      ready.close
      line = input.sysread(32_768)
      while line == "\n" || line.lstrip == "batch\n"
        line == "\n" ? IS_KNOWN && WarmUp.exercise : prepare_batch
        line = input.sysread(32_768)
      end
      line << input.sysread(32_768) until line.end_with?("\n")
      input.close
      Decoder.decode(line)
    end

    # Given a file, `reopen` would also take its name.
    def prepare_batch
      IO.open(IO.sysopen(CASE_INPUT), "r") { |input| STDIN.reopen(input) }
      buffer_output
    end

    # A case's output is buffered as for a pipe. SIGXCPU stands for any time limit.
    def buffer_output
      STDOUT.sync = false
      trap("XCPU") do |number|
        STDOUT.flush
      ensure
        trap(number, "SYSTEM_DEFAULT")
        Process.kill(number, Process.pid)
      end
    end

    def begin_job(job)
      @job = job
      buffer_output if job["is_case"] && !@warm
      ARGV.concat(job["args"].each(&:freeze)) if @warm
      ENV.clear.update(job["env"].except("ONCEVM_CONTEXT")) if job["env"]
      move_to(job["cwd"]) if job["cwd"]
      Random.srand(job["seed"][0, 32].hex) if @warm
      @entrypoint = job["entrypoint"]
      # Decoded now, before the program can change the core classes.
      @inputs = Decoder.decode(File.binread(INPUTS)) if @entrypoint
    end

    def move_to(directory)
      Dir.chdir(directory)
    rescue SystemCallError => e
      fail_with(e.class.to_s, "cannot enter #{directory}")
    end

    def start_cold(job)
      File.write(path = "#{JOB}/description", "#{Encoder.encode(job)}\n")
      description = File.open(path)
      File.unlink(path)
      script = job["dialogue"] == "Cell" ? File::NULL : job["source"] || $PROGRAM_NAME
      variables = { **job["env"].to_h, "ONCEVM_RUNNER" => "cold", "RUBYOPT" => @rubyopt }
      streams = { JOB_FD => description, READY_FD => [File::NULL, "w"] }
      exec(variables, [RbConfig.ruby, "ruby"], script, *job["args"], streams)
    end

    def after_script
      return if (@uncaught = $! || @early_error)
      return unless @entrypoint && @has_started && Process.pid == @pid

      handler = find_handler
      fail_with("MissingHandler", "the source has no method named #{@entrypoint}") unless handler
      write_result(handler.call(@inputs))
    rescue Exception => e
      hide_frames(e)
      raise @uncaught = e
    end

    # A method of Kernel, such as `test` or `open`, is not the program's.
    def find_handler
      handler = Kernel.instance_method(:method).bind_call(MAIN, @entrypoint)
      handler unless [Kernel, BasicObject].include?(handler.owner)
    rescue NameError
      nil
    end

    def write_result(value)
      problem = catch(:invalid) { return write(RESULT, Encoder.encode(value, Conversions)) }
      fail_with("InvalidResult", "the result is not JSON: #{problem}")
    end

    def hide_frames(error)
      seen = {}.compare_by_identity
      while error && !seen.key?(error)
        seen[error] = true
        frames = error.backtrace&.grep_v(/\A#{RUNNER_DIR}/o)
        error.set_backtrace(frames) if frames && !error.frozen?
        error = error.cause
      end
    end

    def fail_with(type, message)
      STDERR.write("#{type}: #{message}\n") unless STDERR.closed?
      report(type, message, "")
      raise SystemExit, 1
    end

    # `last` is what the script raised, unless a hook has raised something since.
    def after_hooks(last)
      QuickExit.status = exit_status(last) if last.equal?(@uncaught)
      error = [last, @uncaught].find { |it| it && !it.is_a?(SystemExit) }
      report_uncaught(error) if error && !(last.is_a?(SystemExit) && last.success?)
    rescue Exception
      # The interpreter prints the program's error, and the program must not see us fail.
      nil
    end

    def exit_status(error)
      case error
      when nil then @has_started ? 0 : @cell_status
      when SystemExit then error.status
      when StandardError, ScriptError then 1
      end
    end

    def report_uncaught(error)
      return if error.is_a?(SignalException)

      report(error.class.to_s, error.message.to_s, describe(error))
    end

    # `full_message` puts its caller in place of a missing backtrace, as a syntax error's is.
    def describe(error)
      is_bare = !error.backtrace&.any? && error.respond_to?(:detailed_message)
      error.public_send(is_bare ? :detailed_message : :full_message, highlight: false)
    end

    def report(type, message, traceback)
      fields = { type:, message:, traceback: }
      write(ERROR, Encoder.encode(fields.transform_values { |it| as_text(it)[0, MAX_REPORT] }))
    end

    def as_text(text)
      text = text.dup.force_encoding("UTF-8") if text.encoding == Encoding::BINARY
      text.encode("UTF-8", invalid: :replace, undef: :replace)
    end

    def write(path, text)
      File.binwrite(path, text) if Process.pid == @pid
    end
  end

  start
  Object.send(:remove_const, :OncevmRunner)
end
