# frozen_string_literal: true

# The Ruby runner.
#
# The agent starts a real `ruby main.rb`, and RUBYOPT requires this file. It stops the interpreter
# just before the parser reads main.rb, and the snapshot is taken there. When a job arrives, the
# interpreter itself goes on to parse and run the file, so no frame of ours is beneath the program.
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
  INPUTS = "/run/oncevm/job/inputs"
  RESULT = "/run/oncevm/job/result"
  ERROR = "/run/oncevm/job/error"
  NATIVE = "/usr/local/lib/oncevm/native.so"
  MAX_REPORT = 16_000
  MAIN = TOPLEVEL_BINDING.receiver
  SCRIPT = File.expand_path($PROGRAM_NAME)
  RUNNER_DIR = "#{File.dirname(__FILE__)}/".freeze

  # Work that is done before the snapshot, so that no job has to.
  module WarmUp
    LIBRARIES = %w[
      json set time date securerandom digest bigdecimal base64 csv stringio strscan ostruct pp
      prettyprint forwardable fileutils tempfile tmpdir timeout delegate singleton benchmark uri
      random/formatter
    ].freeze

    class << self
      def run
        LIBRARIES.each { |name| cache(name) }
        exercise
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
        Gem::Specification.stubs_for(library).each(&:to_spec)
      end

      def exercise
        Encoder.encode(Decoder.decode(+'{"job": ["warm\n", 1.5, 2, null, true]}'))
        QuickExit.flush_files
        # The first call seeds the default generator from the kernel.
        Random.srand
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

    class << self
      attr_writer :status

      # Finalizers run after exit hooks, error messages and the end of threads, the oldest last.
      def install
        ObjectSpace.define_finalizer(@keeper = Object.new, proc { attempt })
      end

      def attempt
        EXIT.call(@status) if @status && !foreign_code? && flush_files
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
      (@warm ? %w[json cells precompile random] : %w[json]).each { |name| load_helper(name) }
      STDOUT.sync = true
      restore_environment
      load(__FILE__, true)
      # Registered first, so it runs after the program's own hooks.
      at_exit { after_hooks($!) }
      QuickExit.install
      begin_job(receive_job) unless @warm
      serve_cells if cell?
      before_parsing { |script| @warm ? await_job(script) : forget_file }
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

    # Ruby sets the script's encoding after the last `-r`, and right before it parses.
    def before_parsing
      script = ObjectSpace.each_object(File).find { |io| !io.closed? && io.path == $PROGRAM_NAME }
      script&.define_singleton_method(:set_encoding) do |*encodings|
        singleton_class.remove_method(:set_encoding)
        yield self
        set_encoding(*encodings)
      end
    end

    def forget_file
      $LOADED_FEATURES.delete(__FILE__)
    end

    def await_job(script)
      forget_file
      load_native
      # After that change, the next `require` indexes all loaded files again.
      require "rubygems"
      File.truncate(SCRIPT, 0)
      script.rewind
      begin_job(receive_job { warm_up })
      @random::Seeds.install(@native) if @job["in_sandbox"]
      replace_script(script, @job["source"]) if @job["source"]
      serve_cells if cell?
      read_shebang(script)
    end

    def load_native
      require NATIVE
      $LOADED_FEATURES.delete(NATIVE)
      @native, @random = %i[OncevmNative OncevmRandom].map { Object.send(:remove_const, _1) }
    end

    def warm_up
      # One of these is the name that the parser will get.
      @script_names = ObjectSpace.each_object(String).select { _1.frozen? && _1 == $PROGRAM_NAME }
      precompile if @imports
      WarmUp.run
    end

    # The script's name is interned, so a gem's literal of the same text would change with it.
    def precompile
      name = String.new($PROGRAM_NAME)
      rename_script(__FILE__)
      Precompile.run(@imports)
      rename_script(name)
    end

    # Makes Ruby run this file, not the one on its command line.
    def replace_script(script, name)
      script.reopen(name)
      rename_script(name)
      @native.set_script_name(name)
    end

    def rename_script(name)
      @script_names.each { |string| @native.replace_frozen(string, name) }
    end

    def receive_job
      input = IO.for_fd(JOB_FD, "rb")
      ready = IO.for_fd(READY_FD, "wb")
      yield if block_given?
      ready.syswrite(".")
      ready.close
      line = input.sysread(32_768)
      line << input.sysread(32_768) until line.end_with?("\n")
      input.close
      Decoder.decode(line)
    end

    def begin_job(job)
      @job = job
      ARGV.concat(job["args"].each(&:freeze)) if @warm
      ENV.clear.update(job["env"]) if job["env"]
      Random.srand(job["seed"][0, 32].hex) if @warm
      @entrypoint = job["entrypoint"]
      # Decoded now, before the program can change the core classes.
      @inputs = Decoder.decode(File.binread(INPUTS)) if @entrypoint
    end

    # Ruby took the options of a `#!` line from the placeholder. Only `-w` can be applied later.
    def read_shebang(script)
      return if script.eof?

      start = script.readpartial(1024)
      script.ungetbyte(start)
      return unless start.start_with?("#!")

      script.lineno = 1
      case start
      when /\A#!(?:(?! -).)*ruby -w\n/ then $VERBOSE = Warning[:deprecated] = true
      when /\A#!(?!.*ruby)/, /\A#!.*(?:ruby.* -|\r$)/ then start_cold
      end
    end

    def start_cold
      File.write(path = "#{File.dirname(RESULT)}/description", "#{Encoder.encode(@job)}\n")
      job = File.open(path)
      File.unlink(path)
      variables = { "ONCEVM_RUNNER" => "cold", "RUBYOPT" => @rubyopt }
      streams = { JOB_FD => job, READY_FD => [File::NULL, "w"] }
      exec(variables, [RbConfig.ruby, "ruby"], $PROGRAM_NAME, *ARGV, streams)
    end

    def after_script
      return @uncaught = $! if $!
      return unless @entrypoint && Process.pid == @pid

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
      problem = catch(:invalid) { return write(RESULT, Encoder.encode(value)) }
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
      when nil then @cell_status || 0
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
      error.public_send(error.backtrace&.any? ? :full_message : :detailed_message, highlight: false)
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
