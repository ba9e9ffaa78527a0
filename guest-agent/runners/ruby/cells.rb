# frozen_string_literal: true

module OncevmRunner
  # Runs cells in the top-level binding, one after another, until the VM ends.
  # Not a class, which a program would find among Object's subclasses.
  module Cells
    extend self

    MAX_THREAD_WAIT_SECONDS = 10
    THREAD_NOTICE = "oncevm: the run ended with a thread still running; join it in the cell\n"
    MAX_QUEUED_DISPLAYS = 100
    # A write of up to 4,096 bytes to a FIFO is atomic.
    MAX_INLINE_BYTES = 4000
    RESULT_MARK = "application/vnd.oncevm.result"

    # A runner that was started cold has no `native`, and leaves its peak memory to the agent.
    def serve(runner, native)
      prepare(runner)
      pid = Process.pid
      @max_inline = MAX_INLINE_BYTES
      source = nil
      loop do
        exit_code = run(source)
        exit!(exit_code) unless Process.pid == pid
        undo_header if @old_variables
        @lock.synchronize do
          @is_open = false
          inline = " =#{@result}" if @result && exit_code.zero?
          notify("#{exit_code} #{native&.peak_kib}#{inline}")
        end
        source = receive_source
      end
    end

    # Returns the exit code.
    def run_alone(runner)
      prepare(runner)
      run { wait_for_threads }
    end

    def show(value, mime)
      unless mime.length <= 100 && mime.match?(%r{\A[a-z\d][\w.+-]*/[a-z\d][\w.+-]*\z}i)
        raise ArgumentError, "#{mime.inspect} is not a media type such as \"text/html\""
      end

      publish(forms_of(value, mime))
      nil
    end

    private

    def forms_of(value, mime)
      is_data = @is_rich && mime == "text/plain" && (value in Hash | Array)
      text = value.is_a?(String) ? value : value.inspect
      { "application/json" => (as_json(value) if is_data) }.compact.merge(mime => text)
    end

    def publish(forms)
      display = forms.map { |mime, content| "#{mime} #{content.bytesize}\n".b + content.b }.join
      @lock.synchronize do
        @queued.shift if @queued.size == MAX_QUEUED_DISPLAYS
        @queued << display
        # The agent reads no displays between cells, so sending one would block the thread.
        send_displays if @is_open
      end
    end

    def prepare(runner)
      @runner = runner
      @notes = File.open("#{JOB}/notes", File::WRONLY)
      @seen = File.open("#{JOB}/seen", "rb")
      @next_cell = File.open("#{JOB}/next", "rb")
      @lock = Mutex.new
      @count = @max_inline = 0
      @queued = []
      MAIN.define_singleton_method(:display) { |data, mime = "text/plain"| Cells.show(data, mime) }
    end

    # Waits for the next cell. Returns nil if its source is in its file.
    def receive_source
      message = @next_cell.sysread(4096).force_encoding(Encoding::UTF_8)
      message.byteslice(1..).delete_prefix("\uFEFF") if message.getbyte(0) == "=".ord
    end

    def send_displays
      while (display = @queued.shift)
        @runner.write("#{JOB}/display", display)
        notify("display")
        @seen.sysread(1)
      end
    end

    def wait_for_threads
      deadline = now + MAX_THREAD_WAIT_SECONDS
      while (thread = Thread.list.find { |it| working?(it) })
        return STDERR.write(THREAD_NOTICE) if now > deadline

        begin
          thread.join(0.1)
        rescue StandardError, ScriptError
          # The thread has reported its own error, which would not fail a script either.
          nil
        end
      end
    end

    # The library `timeout` keeps a thread, which sleeps until its last limit would have passed.
    def working?(thread)
      thread != Thread.current && thread.name != "Timeout" && !thread.to_s.include?("sleep_forever")
    end

    def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

    # Without `source`, the cell is in its file. Returns the exit code.
    def run(source = nil)
      @result = ""
      interruptible do
        @lock.synchronize { send_displays }
        source ||= File.read(INPUTS, mode: "rb:BOM|UTF-8")
        source = apply_header(source) if source.getbyte(0) == 1
        deliver(TOPLEVEL_BINDING.eval(source, "<cell #{@count += 1}>", 1))
        yield if block_given?
      end
      0
    rescue SystemExit => e
      e.status & 0xff
    rescue Exception => e
      report_error(e)
      1
    end

    # Returns what follows the header, whose words hold for this cell only.
    def apply_header(source)
      line, _, rest = source.b.byteslice(1..).partition("\n")
      @old_variables = {}
      line.split.each do |word|
        @is_rich = true if word == "rich"
        next unless word.start_with?("env=")

        name, _, value = [word.delete_prefix("env=")].pack("H*").partition("=")
        old = ENV.fetch(name, nil)
        ENV[name] = value
        @old_variables[name] = old unless @old_variables.key?(name)
      end
      rest.delete_prefix("\uFEFF".b).force_encoding(Encoding::UTF_8)
    end

    def undo_header
      @old_variables.each { |name, value| ENV[name] = value }
      @old_variables = @is_rich = nil
    end

    def interruptible
      @is_open = true
      Signal.trap("INT", "DEFAULT")
      yield
    ensure
      # Not IGNORE, which a process that a thread starts would inherit.
      Signal.trap("INT") { nil }
    end

    def deliver(value)
      return if nil.equal?(value)
      return show_result(value) if @is_rich

      encoded = as_json(value)
      unless encoded
        text = @runner.as_text(value.inspect)
        show(text, "text/plain")
      end
      encoded ||= Encoder.encode(text)
      @result = encoded.bytesize <= @max_inline ? encoded : nil
      @runner.write(RESULT, encoded) unless @result
    end

    def show_result(value)
      forms = forms_of(value, "text/plain").transform_values { |it| @runner.as_text(it) }
      publish({ RESULT_MARK => "", **forms })
    end

    def as_json(value)
      catch(:invalid) do
        text = Encoder.encode(value)
        # The host refuses an integer beyond the range of a double.
        return text unless text.match?(/(\A|[\[,:])-?\d{309}/)
      end
      nil
    end

    def report_error(error)
      frames = error.backtrace || []
      own = frames.take_while { |it| !it.start_with?(RUNNER_DIR) }
      error.set_backtrace(own) unless error.frozen?
      @runner.hide_frames(error)
      STDERR.write(@runner.describe(error).chomp, "\n") unless STDERR.closed?
      @runner.report_uncaught(error)
    rescue Exception
      # The error's own methods may raise, which must not end the interpreter.
      nil
    end

    def notify(line)
      [STDOUT, STDERR].each { |stream| stream.flush unless stream.closed? }
      @notes.syswrite("#{line}\n")
    end
  end
end
